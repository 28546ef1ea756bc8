"""Has a chat template write a reply, and checks what is read from it."""

import json
import re
import warnings
from functools import cache

import numpy as np
import transformers
from tokenizers import Tokenizer

from continuum.backends.local.chat.history import plain
from continuum.backends.local.chat.markers import Markers
from continuum.backends.local.chat.outputs import Outputs
from continuum.backends.local.chat.template import ChatTemplate
from continuum.calls import Request
from tests.support.models import byte_tokenizer

PLACE = {"type": "object", "properties": {"floor": {"type": "integer"}, "zip": {"type": "string"}}}
PARAMETERS = {
    "type": "object",
    "properties": {
        "city": {"type": "string", "description": "Where."},
        "days": {"type": "integer", "description": "How long."},
        "is_metric": {"type": "boolean", "description": "The units."},
        "note": {"type": "string", "description": "Anything."},
        "place": {**PLACE, "description": "Exactly where."},
        "ratio": {"type": "number", "description": "A share."},
        "tags": {"type": "array", "items": {"type": "string"}, "description": "Labels."},
    },
    "required": ["city"],
}
NOTHING = {"type": "object", "properties": {}, "required": []}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": "Asks.", "parameters": schema}}
    for name, schema in (("get_weather", PARAMETERS), ("get-time", NOTHING))
]
SIMPLE = ("get_weather", {"city": "90210", "days": 2})
RICH = (
    "get_weather",
    {
        "city": "São Paulo",
        "days": -3,
        "is_metric": False,
        "note": 'if a < b && c:\n    print("it\'s {x}", [1])',
        "place": {"floor": 4, "zip": "007"},
        "ratio": 0.25,
        "tags": ["a, b", "12"],
    },
)
BARE = ("get-time", {})
USER = {"role": "user", "content": "Is it raining?"}
_TOKEN = (
    r"<\|[^<>\s]+>|<[^<>\s]+\|>|<\uff5c[^<>\s]+\uff5c>|\[/?[A-Z_]{4,}\]|</?(?:tool_call|arg_\w+)>"
)


@cache
def _bytes():
    return byte_tokenizer().backend_tokenizer.to_str()


def tokenizer_for(source, has_tokens=True, **settings):
    """A token for each byte and, if `has_tokens`, a special one for each marker."""
    core = Tokenizer.from_str(_bytes())
    core.add_special_tokens(["<s>", "</s>", *sorted(set(re.findall(_TOKEN, source))) * has_tokens])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<s>", eos_token="</s>", chat_template=source, **settings
    )


def message_of(calls=(), text="", thought=""):
    made = [
        {
            "id": f"abcdefgh{n}",
            "type": "function",
            "function": {"name": f, "arguments": json.dumps(a)},
        }
        for n, (f, a) in enumerate(calls)
    ]
    return {"role": "assistant", "content": text, "reasoning_content": thought, "tool_calls": made}


def calls_of(reply):
    functions = (call["function"] for call in reply.tool_calls)
    return [(each["name"], json.loads(each["arguments"])) for each in functions]


class Model:
    """All of a local model but its weights."""

    def __init__(self, source, has_tokens=True, **settings):
        self.tokenizer = tokenizer_for(source, has_tokens, **settings)
        self.template = ChatTemplate(self.tokenizer, "m")
        core, self.size = self.tokenizer.backend_tokenizer, len(self.tokenizer)
        self.outputs = Outputs(core, self.template, self.size, {self.tokenizer.eos_token_id})

    def render(self, messages, **options):
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*rendered inline")
            return self.template.render(messages, {"tools": TOOLS} | options)

    def start(self, messages=(USER,), **options):
        request = Request("m", list(messages), {"tools": TOOLS} | options, None, None)
        prepared = self.outputs.prepare(request, self.render(messages, **options))
        return *prepared, self.outputs.eos_ids(request)

    def _text(self, output, **options):
        """What reaches the parser."""
        detokenizer, _, _, eos_ids = self.start(**options)
        tokens = self.tokenizer.encode(output, add_special_tokens=False)
        end = next((n for n, token in enumerate(tokens) if token in eos_ids), len(tokens))
        return "".join(map(detokenizer.push, tokens[:end])) + detokenizer.flush()

    def read(self, output, *, at_every_split=True, **options):
        """The reasoning, text and calls, which must be the same however the output comes."""
        text = self._text(output, **options)
        messages = options.pop("messages", [USER])
        request = Request("m", messages, {"tools": TOOLS} | options, None, None)
        prompt = self.render(messages, **options)
        splits = [[text[:at], text[at:]] for at in range(len(text)) if at_every_split]
        results = []
        for pieces in ([text], [*text, ""], *splits):
            parser = self.outputs.prepare(request, prompt)[1]
            deltas = [delta for piece in pieces[:-1] for delta in parser.push(piece)]
            deltas += parser.push(pieces[-1], is_last=True)
            assert "".join(delta.text for delta in deltas) == parser.text
            assert "".join(delta.reasoning for delta in deltas) == parser.reasoning
            assert sum(len(delta.tool_calls) for delta in deltas) == len(parser.tool_calls)
            results.append((parser.reasoning, parser.text, calls_of(parser)))
            assert results[-1] == results[0], pieces
        return results[0]

    def allows(self, output, **options):
        """Whether the grammar lets a model write this, and then stop."""
        _, _, constraint, eos_ids = self.start(**options)
        for end in self.template.reply_format({}).ends:
            output = output.partition(end)[0].rstrip()
        for token in self.tokenizer.encode(output + "</s>", add_special_tokens=False):
            if constraint.mask(np.zeros(self.size, np.float32))[token] < 0:
                return False
            if token in eos_ids or constraint.completes(token):
                break
        return True

    def babble(self, seed, start="", **options):
        """What a model that knows only how to start makes of the rest, under the grammar."""
        detokenizer, parser, constraint, eos_ids = self.start(**options)
        random, tokens = np.random.default_rng(seed), []
        given = self.tokenizer.encode(start, add_special_tokens=False)
        bias = np.zeros(self.size, np.float32)
        bias[self.tokenizer.encode("\"'<>/]}),\n |", add_special_tokens=False)], bias[256:] = 3, 5
        while len(tokens) < 5000:
            logits = constraint.mask(bias + random.gumbel(size=self.size).astype(np.float32))
            tokens.append(token := given.pop(0) if given else int(logits.argmax()))
            assert logits[token] > -np.inf
            is_last = token in eos_ids or constraint.completes(token)
            parser.push("" if token in eos_ids else detokenizer.push(token), is_last)
            if is_last:
                return parser, self.tokenizer.decode(tokens)
        raise AssertionError(f"it does not end: {self.tokenizer.decode(tokens)!r:.400}")

    def written(self, calls=(), text="", thought="", **options):
        """The template's rendering of that turn, from where the model would have begun it."""
        message = message_of(calls, text, thought)
        probes = self.template._conventions(options).probes
        spelled = probes.spelling.spell([USER, plain(message, 1, None)])
        whole, prompt = (
            probes.render(messages, probes._tools, prompts).rpartition(USER["content"])[2]
            for messages, prompts in ((spelled, False), ([USER], True))
        )
        if whole.startswith(prompt):
            output = whole.removeprefix(prompt)
        else:
            output = whole.removeprefix(Markers().common_start(whole, prompt))
            output = output.removeprefix("".join(Markers().find(prompt[-40:])[-1:]) or prompt)
        own = self.template.reply_format(options).thought
        is_open = own and prompt.rstrip().endswith(own.opening) and own.closing not in output
        return own.closing + output if is_open else output
