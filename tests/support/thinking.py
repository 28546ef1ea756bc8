"""A chat template that drops earlier reasoning, as Qwen3's does, and a tool loop to give it."""

import json

from tests.support.conversations import words

THINKING = (
    "{% set ns = namespace(last=0) %}"
    "{% for m in messages %}{% if m.role == 'user' %}{% set ns.last = loop.index0 %}{% endif %}"
    "{% endfor %}"
    "{% if tools %}<|im_start|>tools\n{{ tools | tojson }}<|im_end|>\n{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role + '\n' }}"
    "{% if m.reasoning_content and loop.index0 > ns.last %}"
    "<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}"
    "{% for c in m.tool_calls or [] %}<tool_call>{{ c.function | tojson }}</tool_call>{% endfor %}"
    "<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def tool_round(number, size_bytes=100):
    """An assistant's thought and call, and the result."""
    function = {"name": "search", "arguments": json.dumps({"page": number})}
    call = {"id": f"call_{number}", "type": "function", "function": function}
    thought = words(f"thought {number}", size_bytes // 2)
    return [
        {"role": "assistant", "content": None, "reasoning_content": thought, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": call["id"], "content": words(number, size_bytes)},
    ]


def episode(num_rounds=3, size_bytes=100):
    """Up to the last result."""
    start = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Look it up."}]
    return [*start, *(m for n in range(num_rounds) for m in tool_round(n, size_bytes))]
