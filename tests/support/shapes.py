"""A small chat template for each shape in which models write their replies."""

from typing import NamedTuple

_LOOP = "{% for c in m.tool_calls %}{% set f, a = c.function.name, c.function.arguments %}"
_PAIRS = "{% for k, v in a | items %}"
_END = "{% endfor %}"
_COMMA = "{{ ', ' if not loop.last }}"
_TEXT_OR_JSON = "{{ v if v is string else v | tojson }}"


def calls(each, before="", after=""):
    return f"{{% if m.tool_calls %}}{before}{_LOOP}{each}{_END}{after}{{% endif %}}"


def thought(opening, closing):
    written = opening + "{{ m.reasoning_content }}" + closing
    return f"{{% if m.reasoning_content %}}{written}{{% endif %}}"


def template(turn, prompt="<|model|>", start="<|model|>", top=""):
    """`turn` is the assistant's, with its end."""
    source = (
        f"{top}<|tools|>{{{{ tools | tojson }}}}"
        "{% for m in messages %}{% if m.role == 'assistant' %}"
        f"{start}{turn}"
        "{% else %}<|turn|>{{ m.role }}: {{ m.content }}<|done|>{% endif %}{% endfor %}"
        f"{{% if add_generation_prompt %}}{prompt}{{% endif %}}"
    )
    return source.replace("%}\n", "%}{{ '\\n' }}")  # Jinja would trim it


class Shape(NamedTuple):
    source: str
    call: str
    """`get_weather(city="90210", days=2)` as its model writes it."""
    thinking: str = "{}"
    answer: str = "{}"


_JSON = '{"city": "90210", "days": 2}'
_OBJECT = '{"name": "{{ f }}", "arguments": {{ a | tojson }}}'
_CONTENT = "{{ m.content }}"
_QUOTED = (
    "{% macro put(v) %}{% if v is string %}<|q|>{{ v }}<|q|>{% elif v is mapping %}{{ '{' }}"
    "{% for k, x in v | dictsort %}{{ k }}:{{ put(x) }}{{ ',' if not loop.last }}{% endfor %}}"
    "{% elif v is iterable %}[{% for x in v %}{{ put(x) }}{{ ',' if not loop.last }}{% endfor %}]"
    "{% else %}{{ v | tojson }}{% endif %}{% endmacro %}"
)
_NESTED = (
    "{% macro put(v) %}{% if v is mapping %}"
    "{% for k, x in v | items %}<|x|><{{ k }}>{{ put(x) }}<|x|></{{ k }}>{% endfor %}"
    "{% elif v is iterable and v is not string %}"
    "{% for x in v %}<|x|><li>{{ put(x) }}<|x|></li>{% endfor %}"
    f"{{% else %}}{_TEXT_OR_JSON}{{% endif %}}{{% endmacro %}}"
)
_NINE = "{% if c.id | length != 9 %}{{ raise_exception('an id has nine characters') }}{% endif %}"
_ONE = "{% if m.tool_calls | length > 1 %}{{ raise_exception('one call at most') }}{% endif %}"
_ONE_SYSTEM = (
    "{% for m in messages[1:] if m.role == 'system' %}{{ raise_exception('late') }}{% endfor %}"
)
_PARTS = (
    "{% if m.content is string %}{{ m.content }}{% else %}{% for p in m.content %}"
    "{{ p.text if p.type == 'text' else '[THINK]' + p.thinking + '[/THINK]' }}"
    "{% endfor %}{% endif %}"
)

SHAPES = {
    "json in tags": Shape(
        template(
            thought("<ponder>", "</ponder>\n")
            + _CONTENT
            + calls(f"\n<use>\n{_OBJECT}\n</use>")
            + "<|done|>",
            top=_ONE_SYSTEM,
        ),
        f'<use>\n{{"name": "get_weather", "arguments": {_JSON}}}\n</use>',
        "<ponder>{}</ponder>\n",
    ),
    "bare json": Shape(
        template(
            "{% if m.tool_calls %}"
            + _ONE
            + calls('{"name": "{{ f }}", "parameters": {{ a | tojson }}}')
            + "<|wait|>{% else %}{{ m.content }}<|done|>{% endif %}"
        ),
        f'{{"name": "get_weather", "parameters": {_JSON}}}',
    ),
    "json list with ids": Shape(
        template(
            _PARTS
            + calls(
                _NINE
                + '{"tool": "{{ f }}", "input": {{ a | tojson }}, "id": "{{ c.id }}"}'
                + _COMMA,
                "[CALLS][",
                "]",
            )
            + "</s>"
        ),
        f'[CALLS][{{"tool": "get_weather", "input": {_JSON}, "id": "abcdefgh0"}}]',
        "[THINK]{}[/THINK]",
    ),
    "name as key": Shape(
        template(_CONTENT + calls('{"{{ f }}": {{ a | tojson }}}' + _COMMA, "<|do|>[", "]<|od|>")),
        f'<|do|>[{{"get_weather": {_JSON}}}]<|od|>',
    ),
    "arguments as text": Shape(
        template(
            _CONTENT
            + calls("<|one|>{{ f }}\n```json\n{{ a + '\\n' }}```<|eno|>", "<|all|>", "<|lla|>")
            + "<|done|>",
            prompt="<|model|><think>\n",
            top="{# </think> #}",
        ),
        f"<|all|><|one|>get_weather\n```json\n{_JSON}\n```<|eno|><|lla|>",
        "{}</think>",
    ),
    "name in the id": Shape(
        template(_CONTENT + calls("<|one|>{{ c.id }}<|with|>{{ a | tojson }}<|eno|>") + "<|done|>"),
        f"<|one|>functions.get_weather:0<|with|>{_JSON}<|eno|>",
    ),
    "opened by the prompt": Shape(
        template(
            "{% if m.content %}>>>say\n{{ m.content }}{% endif %}"
            + calls(">>>{{ f }}\n{{ a | tojson }}")
            + "<|done|>",
            prompt="<|model|>>>>",
        ),
        f"get_weather\n{_JSON}",
        answer="say\n{}",
    ),
    "tagged values": Shape(
        template(
            "<think>\n{{ m.reasoning_content }}\n</think>\n\n"
            + _CONTENT
            + calls(
                f"<use>\n<fn={{{{ f }}}}>\n{_PAIRS}<arg={{{{ k }}}}>\n"
                f"{{{{ v | tojson if v is iterable and v is not string else v }}}}\n</arg>\n{_END}"
                "</fn>\n</use>"
            )
            + "<|done|>",
            prompt="<|model|><think>\n{{ '\\n</think>\\n\\n' if enable_thinking is false }}",
        ),
        "<use>\n<fn=get_weather>\n<arg=city>\n90210\n</arg>\n<arg=days>\n2\n</arg>\n</fn>\n</use>",
        "{}\n</think>\n\n",
    ),
    "tagged keys": Shape(
        template(
            _CONTENT
            + calls(
                f"<|do|>{{{{ f }}}}{_PAIRS}<|k|>{{{{ k }}}}<|v|>{_TEXT_OR_JSON}<|e|>{_END}<|od|>"
            )
        ),
        "<|do|>get_weather<|k|>city<|v|>90210<|e|><|k|>days<|v|>2<|e|><|od|>",
    ),
    "typed tags": Shape(
        template(
            _CONTENT
            + calls(
                f'<run n="{{{{ f }}}}">{_PAIRS}<p n="{{{{ k }}}}" '
                f'text="{{{{ v is string | tojson }}}}">'
                f"{_TEXT_OR_JSON}</p>{_END}</run>\n",
                "\n\n<runs>\n",
                "</runs>",
            )
            + "<|done|>"
        ),
        '\n\n<runs>\n<run n="get_weather"><p n="city" text="true">90210</p>'
        '<p n="days" text="false">2</p></run>\n</runs>',
    ),
    "cdata": Shape(
        template(
            _CONTENT
            + calls(
                f'<run n="{{{{ f }}}}">{_PAIRS}<p n="{{{{ k }}}}">'
                "{{ '<![CDATA[' + v + ']]>' if v is string and '<' in v else v }}"
                f"</p>{_END}</run>"
            )
            + "<|done|>"
        ),
        '<run n="get_weather"><p n="city">90210</p><p n="days">2</p></run>',
    ),
    "nested tags": Shape(
        template(
            _CONTENT + calls('<|do|><run n="{{ f }}">{{ put(a) }}<|x|></run>') + "<|done|>",
            top=_NESTED,
        ),
        '<|do|><run n="get_weather"><|x|><city>90210<|x|></city>'
        "<|x|><days>2<|x|></days><|x|></run>",
    ),
    "python": Shape(
        template(
            _CONTENT
            + calls(
                f"{{{{ f }}}}({_PAIRS}{{{{ k }}}}={{{{ v | tojson if v is string else v }}}}"
                f"{_COMMA}{_END}){_COMMA}",
                "<|do|>[",
                "]<|od|>",
            )
            + "<|done|>"
        ),
        '<|do|>[get_weather(city="90210", days=2)]<|od|>',
    ),
    "own quotes": Shape(
        template(
            "{% if m.tool_calls %}"
            + thought("<|side>idea\n", "\n<side|>")
            + "{% endif %}"
            + _CONTENT
            + calls("<|do>run:{{ f }}{{ put(a) }}<do|>")
            + "{{ '<|wait|>' if m.tool_calls else '<|done|>' }}",
            top=_QUOTED,
        ),
        "<|do>run:get_weather{city:<|q|>90210<|q|>,days:2}<do|>",
        "<|side>idea\n{}\n<side|>",
    ),
    "channels": Shape(
        template(
            thought("<|lane|>inner<|body|>", "<|stop|><|from|>model")
            + "{% if m.tool_calls %}{% set c = m.tool_calls[0].function %}"
            "{{ ' ' }}for=tools.{{ c.name }}<|lane|>aside json<|body|>"
            "{{ c.arguments | tojson }}<|wait|>"
            "{% else %}<|lane|>outer<|body|>{{ m.content }}<|done|>{% endif %}",
            prompt="<|from|>model",
            start="<|from|>model",
            top="{# <|constrain|> #}Effort: {{ reasoning_effort | default('medium') }}",
        ),
        f" for=tools.get_weather<|lane|>aside json<|body|>{_JSON}",
        "<|lane|>inner<|body|>{}<|stop|><|from|>model",
        "<|lane|>outer<|body|>{}",
    ),
    "wrapped text": Shape(
        template(
            thought("<|plan|>", "<|nalp|>")
            + "{% if m.content %}<|say|>{{ m.content }}<|yas|>{% endif %}"
            + calls(
                '{"n": "{{ loop.index0 }}", "name": "{{ f }}", "args": {{ a | tojson }}}' + _COMMA,
                "<|do|>[",
                "]<|od|>",
            )
            + "<|done|>"
        ),
        f'<|do|>[{{"n": "0", "name": "get_weather", "args": {_JSON}}}]<|od|>',
        "<|plan|>{}<|nalp|>",
        "<|say|>{}<|yas|>",
    ),
}
