"""Renders messages with the model's chat template, and never drops what the template ignores."""

from __future__ import annotations

import inspect
import json
import re
from collections.abc import Mapping, Sequence
from functools import cached_property, lru_cache, partial
from typing import Any

from continuum.backends.local.chat import history
from continuum.backends.local.chat.conventions import Conventions
from continuum.backends.local.chat.dates import CLOCK, clock_variables, read_date, with_clock
from continuum.backends.local.chat.markers import Markers
from continuum.backends.local.chat.probes import THINKING_SWITCHES, USER
from continuum.backends.local.chat.reply_format import ReplyFormat
from continuum.calls import Message
from continuum.errors import InvalidRequest, describe, warn

SHAPING_OPTIONS = (
    "tools",
    "chat_template_kwargs",
    "reasoning_effort",
    "continue_final_message",
    "add_generation_prompt",
    "date",
)
"""Those that a prompt depends on."""
TOOLS_PREAMBLE = (
    "You may call these functions:\n<tools>\n{tools}\n</tools>\nTo call one, reply with:\n{call}"
)
RESULTS_PREAMBLE = "\nOnce you have its result, answer the user in plain text."
_WARNED_KINDS = {"system", "tools", "tool_calls", "tool"}


class ChatTemplate:
    def __init__(self, tokenizer: Any, model_name: str, image_marker: str | None = None) -> None:
        """`image_marker` is the text that stands for an image, if the model reads them."""
        self._tokenizer, self._model_name = tokenizer, model_name
        self._image_marker = image_marker
        source = tokenizer.chat_template or ""
        self._source: str = "".join(source.values()) if isinstance(source, dict) else source
        self._learnt = lru_cache(maxsize=16)(self._learn)
        self._warned: set[str] = set()
        self.response_schema = getattr(tokenizer, "response_template", None)
        """For `transformers`' own parser of replies, if the checkpoint has one."""

    def render(
        self, messages: Sequence[Message], options: Mapping[str, Any], *, quiet: bool = False
    ) -> str:
        """The prompt for the assistant's next turn. A `quiet` one is not a caller's request."""
        if not self._source:
            raise InvalidRequest(
                f"{self._model_name} has no chat template in Jinja; use generate, or give one with "
                "LocalBackend(chat_template=...) or --chat-template"
            )
        conventions, variables = self._conventions(options), self._variables(options)
        if "reasoning_effort" in options and not quiet:
            self._warn_of_idle_effort(options["reasoning_effort"])
        variables = self._dates(options) | variables
        plain = [history.plain(m, index, self._image_marker) for index, m in enumerate(messages)]
        if continued := _continued_field(plain, options, quiet):
            variables["continue_final_message"] = continued
        tools, ignored = options.get("tools"), conventions.probes.ignored
        if not self.mentions(
            "tool"
        ):  # it may print any role, but its model has not learnt this one
            ignored = ignored | {"tool"}
        # A template that describes schemas in its own words does not know them all.
        for inline in (ignored, ignored | {"tools"}):
            fitted, shown = self._fitted(conventions, inline, [*map(dict, plain)], tools)
            spelled = conventions.probes.spelling.spell(fitted)
            try:
                text = self._apply(spelled, shown, not continued, **variables)
                break
            except Exception as error:  # a template is a program, and may raise anything
                if not shown or conventions.probes.render([USER], shown):
                    raise InvalidRequest(
                        f"the chat template refused the messages: {describe(error)}"
                    ) from error
        if _inline_kinds(inline, plain, tools) and not quiet:
            self._warn_once(
                "inline",
                f"the chat template of {self._model_name} ignores "
                f"{', '.join(sorted(inline & _WARNED_KINDS))}; they are rendered inline instead",
            )
        return text

    def mentions(self, marker: str) -> bool:
        return marker in self._source

    def reply_format(self, options: Mapping[str, Any]) -> ReplyFormat:
        found = self._conventions(options).reply_format
        if options.get("tools") and not found.is_understood and not self.response_schema:
            self._warn_once(
                "calls",
                f"the chat template of {self._model_name} writes tool calls in a format that "
                "could not be derived, so they may come back as text",
            )
        return found

    def _conventions(self, options: Mapping[str, Any]) -> Conventions:
        variables = self._variables(options)
        # Probes are made with thinking on, whatever the request says.
        kept = {name: value for name, value in variables.items() if name not in THINKING_SWITCHES}
        return self._learnt(json.dumps(kept))

    def _learn(self, variables: str) -> Conventions:
        apply = partial(self._apply, **json.loads(variables))
        return Conventions(apply, self._source, self._tokens, self._markers)

    @cached_property
    def _tokens(self) -> set[str]:
        return set(self._tokenizer.get_added_vocab())

    @cached_property
    def _markers(self) -> Markers:
        named = {self._tokenizer.bos_token, self._tokenizer.eos_token}
        return Markers(each for each in self._tokens if each in named or self.mentions(each))

    @cached_property
    def _reserved(self) -> set[str]:
        return {*inspect.signature(self._tokenizer.apply_chat_template).parameters, "messages"}

    def _variables(self, options: Mapping[str, Any]) -> dict[str, Any]:
        given, effort = options.get("chat_template_kwargs", {}), options.get("reasoning_effort")
        if not isinstance(given, dict) or given.keys() & self._reserved:
            raise InvalidRequest(
                "chat_template_kwargs must be a dict of the template's own variables"
            )
        return ({} if effort is None else self._effort(effort)) | given

    def _dates(self, options: Mapping[str, Any]) -> dict[str, Any]:
        day = read_date(options)
        if self.mentions(CLOCK):
            return clock_variables(day)
        is_fixed = "date" in options and self.mentions("date_string")  # as in Llama 3.1's
        return {"date_string": day.strftime("%d %b %Y")} if is_fixed else {}

    def _effort(self, effort: Any) -> dict[str, Any]:
        if not isinstance(effort, str) or not re.fullmatch("[a-z_]{1,20}", effort):
            raise InvalidRequest(
                "reasoning_effort must be a word such as 'none', 'low', 'medium' or 'high', "
                f"not {effort!r:.80}"
            )
        probes = self._learnt("{}").probes
        variables: dict[str, Any] = dict.fromkeys(probes.switches, effort != "none")
        if self.mentions("thinking_budget") and effort == "none":
            variables["thinking_budget"] = 0
        if self.mentions("reasoning_effort") and not (variables and effort == "none"):
            # A template that refuses "none" has a word of its own for it, or its lowest.
            words = (effort, "no_think", "minimal", "low") if effort == "none" else ()
            taken = (w for w in words if probes.render([USER], None, True, reasoning_effort=w))
            variables["reasoning_effort"] = next(taken, effort)
        return variables

    def _warn_of_idle_effort(self, effort: str | None) -> None:
        has_no_thoughts = effort == "none" and not self._conventions({}).reply_format.thought
        if effort is not None and not self._effort(effort) and not has_no_thoughts:
            self._warn_once(
                "effort",
                f"the chat template of {self._model_name} has no setting for "
                f"reasoning_effort={effort!r}, so it has no effect",
            )

    def _fitted(
        self, conventions: Conventions, ignored: set[str], messages: list[Message], tools: Any
    ) -> tuple[list[Message], Any]:
        inline = _inline_kinds(ignored, messages, tools)
        if "tools" in inline:
            listed = "\n".join(json.dumps(tool, ensure_ascii=False) for tool in tools)
            preamble = TOOLS_PREAMBLE.format(tools=listed, call=conventions.example)
            preamble += RESULTS_PREAMBLE if "tool" in ignored else ""
            messages, tools = history.one_system(messages, preamble), None
        elif "second system" in ignored and history.num_system(messages) > 1:
            messages = history.one_system(messages)
        is_native = not ignored & {"system", "tool", "tool_calls"}
        if is_native and "system before a result" in ignored and messages[-1]["role"] == "tool":
            messages = history.system_in_question(messages)
        inline |= ignored & {"late system"}
        return history.inlined(messages, inline, conventions.write_inline), tools

    def _warn_once(self, topic: str, message: str) -> None:
        if topic not in self._warned:
            self._warned.add(topic)
            warn(message)

    def _apply(
        self, messages: list[Message], tools: Any, prompts: bool, /, **variables: Any
    ) -> str:
        def attempt(tools: Any) -> str:
            source = self._tokenizer.get_chat_template(None, tools)
            text: str = self._tokenizer.apply_chat_template(
                messages,
                tools=tools,
                chat_template=with_clock(source),
                add_generation_prompt=prompts,
                tokenize=False,
                **variables,
            )
            return text

        try:
            return attempt(tools or None)
        except Exception:  # it may need a list of tools, or a description of each
            return attempt([*map(history.described, tools or ())])


def _inline_kinds(ignored: set[str], messages: list[Message], tools: Any) -> set[str]:
    used = {message["role"] for message in messages}
    used |= {"tool_calls" for message in messages if message.get("tool_calls")}
    return ignored & (used | {"tools", "system"} if tools else used)


def _continued_field(messages: list[Message], options: Mapping[str, Any], quiet: bool) -> str:
    """The field of the last message that the reply goes on with, if any."""
    continues = options.get("continue_final_message", False)
    if not isinstance(continues, bool):
        raise InvalidRequest(f"continue_final_message must be True or False, not {continues!r:.80}")
    # vLLM's clients give both.
    if options.get("add_generation_prompt", not continues) is continues:
        raise InvalidRequest("add_generation_prompt must be the opposite of continue_final_message")
    if not continues:
        return ""
    last = messages[-1]
    if last["role"] != "assistant" or "tool_calls" in last:
        if quiet:
            return ""
        raise InvalidRequest(
            "continue_final_message needs the last message to be the assistant's, with no calls"
        )
    return (
        "reasoning_content" if last.get("reasoning_content") and not last["content"] else "content"
    )
