"""For one request: how its tokens become a reply, and which tokens it may have."""

from __future__ import annotations

import json
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any

from continuum.backends.local.chat.argument_rules import Inexpressible
from continuum.backends.local.chat.calls import OTHERS, TAGGED
from continuum.backends.local.chat.grammar import Constraint, Form, Grammars
from continuum.backends.local.chat.parsing import Begun, OutputParser, ReplyParts, begun_by
from continuum.backends.local.chat.reply_format import ReplyFormat
from continuum.backends.local.chat.shipped import ShippedParser
from continuum.backends.local.chat.template import ChatTemplate
from continuum.backends.local.chat.text import Detokenizer
from continuum.calls import Request
from continuum.errors import InvalidRequest

_NO_ARGUMENTS = {"type": "object", "properties": {}}
_NO_TEMPLATE = ReplyFormat()


class Outputs:
    def __init__(
        self,
        tokenizer: Any,
        template: ChatTemplate | None,
        vocab_size: int,
        eos_ids: Collection[int],
    ) -> None:
        self._tokenizer, self._template = tokenizer, template
        self._vocab_size, self._eos_ids = vocab_size, frozenset(eos_ids)
        added = tokenizer.get_added_tokens_decoder() if tokenizer else {}
        self._special = {i: token.content for i, token in added.items() if token.special}
        self._added_ids = {token.content: i for i, token in added.items()}
        self._silent_ids: dict[str, set[int]] = {}

    def eos_ids(self, request: Request) -> Collection[int]:
        """A checkpoint may not list the token that ends a turn with calls."""
        return self._eos_ids if request.prompt is not None else self._turn_end_ids

    @cached_property
    def _turn_end_ids(self) -> frozenset[int]:
        ends = self._template.reply_format({}).ends if self._template else ()
        return self._eos_ids | {self._added_ids[end] for end in ends if end in self._added_ids}

    @cached_property
    def _grammars(self) -> Grammars:
        return Grammars(self._tokenizer, self._vocab_size, self._turn_end_ids)

    def prepare(
        self, request: Request, prompt_text: str
    ) -> tuple[Detokenizer, ReplyParts, Constraint | None]:
        template = self._template if request.prompt is None else None
        prompt, tools = prompt_text if template else None, request.options.get("tools", [])
        style = template.reply_format(request.options) if template else _NO_TEMPLATE
        # An end that is a token stops the reply, and its spelling is then only text.
        style = replace(style, ends=tuple(e for e in style.ends if e not in self._added_ids))
        begun = _begun(request, prompt, style)
        if (form := self._form(request.options, begun, style)) is None:
            return *self._free(prompt, tools, style, begun, template), None
        form, constraint = self._constraint(form)
        parser = OutputParser(
            prompt,
            tools if form.functions else (),
            form.style,
            begun=begun,
            others=None,
            answer_is_json=form.answer == "json",
        )
        return self._detokenizer(style.sample + form.style.calls.sample), parser, constraint

    def _free(
        self,
        prompt: str | None,
        tools: list[dict[str, Any]],
        style: ReplyFormat,
        begun: Begun,
        template: ChatTemplate | None,
    ) -> tuple[Detokenizer, ReplyParts]:
        formats = (style.calls, *OTHERS) if tools else (TAGGED,)
        markers = style.sample + "".join(each.sample for each in formats)
        if template and prompt and (schema := template.response_schema):
            markers += json.dumps(schema, ensure_ascii=False).replace("\\", "")
            with suppress(ValueError, TypeError, KeyError):  # one that transformers cannot read
                return self._detokenizer(markers), ShippedParser(prompt, tools, schema)
        return self._detokenizer(markers), OutputParser(prompt, tools, style, begun=begun)

    def _detokenizer(self, markers: str) -> Detokenizer:
        """Special tokens have no text, but for those that a parser looks for."""
        if (silent := self._silent_ids.get(markers)) is None:
            silent = {i for i, text in self._special.items() if text not in markers}
            self._silent_ids[markers] = silent
        return Detokenizer(self._tokenizer, silent)

    def _constraint(self, form: Form) -> tuple[Form, Constraint]:
        if form.functions and form.style.calls is not TAGGED:
            # JSON in tags can hold a call to any schema, or else says why no grammar can.
            with suppress(Inexpressible, InvalidRequest):
                return form, self._grammars.constraint(form)
            form = replace(form, style=replace(form.style, calls=TAGGED, before_calls=""))
        return form, self._grammars.constraint(form)

    def _form(self, options: Mapping[str, Any], begun: Begun, style: ReplyFormat) -> Form | None:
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
        if schema is not None and begun == "text" and options.get("continue_final_message"):
            raise InvalidRequest(
                "'continue_final_message' cannot go with this response_format: "
                "the grammar writes the JSON from its start"
            )
        return Form(
            begun=begun,
            answer="text" if is_text else "none" if must_call else "json",
            schema=schema,
            functions={function["name"]: _arguments(function) for function in functions},
            many_calls=many_calls,
            style=style,
        )


def _begun(request: Request, prompt: str | None, style: ReplyFormat) -> Begun:
    if prompt is None:
        return "text"
    if not request.options.get("continue_final_message"):
        return begun_by(prompt, style)
    last = request.messages[-1]
    if not (content := last.get("content")):
        return "thought" if last.get("reasoning_content") else begun_by(prompt, style)
    start = str(content).lstrip()
    is_open = any(start.startswith(t.opening) and t.closing not in start for t in style.thoughts)
    return "thought" if is_open else "text"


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
