"""For one request: how its tokens become a reply, and which tokens it may have."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any, Literal

from continuum.backends.local.chat.calls import BARE, FORMATS, TAGGED, CallFormat
from continuum.backends.local.chat.grammar import Constraint, Form, Grammars
from continuum.backends.local.chat.parsing import END_THINK, THINK, OutputParser
from continuum.backends.local.chat.template import ChatTemplate
from continuum.backends.local.chat.text import Detokenizer
from continuum.calls import Request
from continuum.errors import InvalidRequest

_NO_ARGUMENTS = {"type": "object", "properties": {}}


class Outputs:
    def __init__(
        self,
        tokenizer: Any,
        template: ChatTemplate | None,
        vocab_size: int,
        eos_ids: Collection[int],
    ) -> None:
        self._tokenizer, self._template = tokenizer, template
        added = tokenizer.get_added_tokens_decoder() if tokenizer else {}
        markers = {THINK, END_THINK, *(m for each in FORMATS for m in (each.opening, each.closing))}
        self._silent_ids = {i for i, t in added.items() if t.special and t.content not in markers}
        self._grammars = Grammars(tokenizer, vocab_size, eos_ids)

    def prepare(
        self, request: Request, prompt_text: str
    ) -> tuple[Detokenizer, OutputParser, Constraint | None]:
        detokenizer = Detokenizer(self._tokenizer, self._silent_ids)
        chat_prompt = prompt_text if request.prompt is None else None
        tools = request.options.get("tools", [])
        own = self._template.call_format if tools and self._template else TAGGED
        if (form := self._form(request.options, chat_prompt, own)) is None:
            return detokenizer, OutputParser(chat_prompt, tools, (own, TAGGED, BARE)), None
        tools, formats = tools if form.functions else (), (form.call_format, TAGGED)
        parser = OutputParser(chat_prompt, tools, formats, form.answer == "json")
        return detokenizer, parser, self._grammars.constraint(form)

    def _form(
        self, options: Mapping[str, Any], chat_prompt: str | None, own: CallFormat
    ) -> Form | None:
        """None if the reply is free."""
        schema, choice = _schema(options), options.get("tool_choice", "auto")
        offered = [tool["function"] for tool in options.get("tools", ()) if tool.get("function")]
        functions, must_call = _callable(offered, choice), choice not in ("auto", "none")
        many_calls = options.get("parallel_tool_calls", True) and isinstance(choice, str)
        limits_calls = choice != "auto" or not many_calls or any(f.get("strict") for f in offered)
        if schema is None and not (offered and limits_calls):
            return None
        is_text = schema is None and not must_call
        for name in ("ignore_eos",) if is_text else ("ignore_eos", "stop"):
            if options.get(name):
                raise InvalidRequest(
                    f"{name!r} cannot go with this response_format or tool_choice: "
                    "the grammar decides where the reply ends"
                )
        return Form(
            thought=self._thought(chat_prompt),
            answer="text" if is_text else "none" if must_call else "json",
            schema=schema,
            functions={function["name"]: _arguments(function) for function in functions},
            many_calls=many_calls,
            call_format=own if functions else TAGGED,
        )

    def _thought(self, chat_prompt: str | None) -> Literal["none", "optional", "begun"]:
        if chat_prompt is None or chat_prompt.rstrip().endswith(END_THINK):
            return "none"
        if chat_prompt.rstrip().endswith(THINK):
            return "begun"
        return "optional" if self._template and self._template.mentions(END_THINK) else "none"


def _schema(options: Mapping[str, Any]) -> dict[str, Any] | None:
    wanted = options.get("response_format", {"type": "text"})
    if wanted["type"] == "text":
        return None
    if wanted["type"] == "json_object":
        return {"type": "object"}
    described = wanted.get("json_schema") if wanted["type"] == "json_schema" else None
    if not isinstance(described, dict) or not isinstance(schema := described.get("schema"), dict):
        raise InvalidRequest(
            "response_format must be a pydantic class, {'type': 'json_object'} or "
            f"{{'type': 'json_schema', 'json_schema': {{'schema': {{...}}}}}}, not {wanted!r:.80}"
        )
    return schema


def _callable(offered: list[dict[str, Any]], choice: Any) -> list[dict[str, Any]]:
    if choice in ("auto", "none"):
        return offered if choice == "auto" else []
    if not offered:
        raise InvalidRequest("tool_choice asks for a call, but there are no tools")
    if choice == "required":
        return offered
    wanted = choice.get("function") if isinstance(choice, dict) else None
    if not isinstance(wanted, dict) or "name" not in wanted:
        raise InvalidRequest(
            "tool_choice must be 'auto', 'none', 'required' or "
            f"{{'type': 'function', 'function': {{'name': ...}}}}, not {choice!r:.80}"
        )
    if not (named := [function for function in offered if function["name"] == wanted["name"]]):
        raise InvalidRequest(
            f"tool_choice names {wanted['name']!r:.80}, which is not among the tools"
        )
    return named


def _arguments(function: dict[str, Any]) -> dict[str, Any]:
    schema = function.get("parameters") or _NO_ARGUMENTS
    if not isinstance(schema, dict) or schema.get("type", "object") != "object":
        raise InvalidRequest(
            f"the parameters of the tool {function['name']!r} must be the schema of an object"
        )
    return {**schema, "type": "object"}
