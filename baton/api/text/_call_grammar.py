"""The grammar of an answer's calls, in each syntax."""

import json

from baton.api.bodies import Function, Json
from baton.api.text import _formats as formats
from baton.api.text._answer_rule import ANY_OBJECT, Rule
from baton.api.text._formats import CallFormat, Syntax
from baton.api.text._gemma_calls import CALL
from baton.api.text._gemma_grammar import GemmaArguments
from baton.api.text._lark import LarkWriter, literal
from baton.api.text._schema import for_llguidance, inner_schema
from baton.api.text._tools import Toolset
from baton.api.text._xml_calls import END_FUNCTION, END_PARAMETER, FUNCTION, PARAMETER
from baton.api.text._xml_values import kind_of
from baton.core import RequestError

_PLAIN_KEYWORDS = {"type", "properties", "required", "title", "description", "$defs", "definitions", "$schema"}
_XML_KEYWORDS = _PLAIN_KEYWORDS | {"additionalProperties", "x-guidance"}


def calls(writer: LarkWriter, call_format: CallFormat, tools: Toolset, *, after_text: bool) -> str:
    """With `after_text`, any text may come first, where the format has an opener."""
    choices = (
        _call(writer, call_format, function, param, _schema(function, param, tools.required))
        for param, function in tools.functions.items()
    )
    call = writer.rule(" | ".join(choices))
    if call_format is formats.HARMONY:  # A call ends the answer.
        return call
    if call_format is formats.LLAMA:  # Its templates take one call in a turn.
        return f"{tag}? {call}" if (tag := writer.token(formats.LLAMA_CALL_TOKEN)) else call
    opener, closer = writer.marker(call_format.opener), writer.marker(call_format.closer)
    first = writer.text_until(call_format.opener, *call_format.other_openers) if after_text else opener
    if call_format.syntax is Syntax.LIST:
        more = f'(", " {call})*' if tools.parallel else ""
        return f'{first} / ?\\[/ {call} {more} "]" {closer}'
    line = "" if call_format.syntax in (Syntax.NAMED, Syntax.BARE_KEYS) else literal("\n")
    rest = f"{line} {call} {line} {closer}"
    return f"{first} {rest} ({line} {opener} {rest})*" if tools.parallel else f"{first} {rest}"


def _schema(function: Function, param: str, required: bool) -> Json:
    schema = ANY_OBJECT
    if required or function.strict:
        schema = _closed(ANY_OBJECT | (function.parameters or {"properties": {}}))
        if schema["type"] != "object":
            raise RequestError(f"The parameters of {function.name!r} must have the type object.", param=param)
    return for_llguidance(schema, param, strict=bool(function.strict))


def _closed(parameters: Json) -> Json:
    """JSON Schema allows properties that are not listed, but a function that lists its parameters takes no others."""
    listed, required = parameters.get("properties"), parameters.get("required", [])
    if not (parameters.keys() <= _PLAIN_KEYWORDS and isinstance(listed, dict) and isinstance(required, list)):
        return parameters
    all_listed = all(isinstance(name, str) and name in listed for name in required)
    return parameters | {"additionalProperties": False} if all_listed else parameters


def _call(writer: LarkWriter, call_format: CallFormat, function: Function, param: str, schema: Json) -> str:
    name = function.name
    if call_format.syntax is Syntax.XML:
        head = literal(f"{FUNCTION}{name}>\n")
        return f"{head} {_xml_parameters(writer, function, param, schema)} {literal(END_FUNCTION)}"
    if call_format.syntax is Syntax.BARE_KEYS:
        return f"{literal(CALL + name)} {GemmaArguments(writer, param, schema).expression()}"
    arguments = writer.matching(Rule(param, schema))
    if call_format.syntax is Syntax.NAMED:
        call_id = f"({writer.marker(formats.MISTRAL_ID)} /[a-zA-Z0-9]{{9}}/)?"
        return f"{literal(name)} {call_id} {writer.marker(formats.MISTRAL_ARGUMENTS)} {arguments}"
    if call_format.syntax is Syntax.CHANNELS:
        to, channel = literal(f"to=functions.{name}"), f'{writer.marker(formats.CHANNEL)} "commentary"'
        kind = f'(" " {writer.marker(formats.CONSTRAIN)}? "json")?'
        return f'({channel} " " {to} | " " {to} {channel}) {kind} {writer.marker(formats.MESSAGE)} {arguments}'
    # In pieces, since llguidance never goes back on a literal, and an answer in JSON may start as a call does.
    pieces = "{", '"name"', ": ", json.dumps(name), ", ", json.dumps(call_format.key), ": "
    return f'{" ".join(map(literal, pieces))} {arguments} "}}"'


def _xml_parameters(writer: LarkWriter, function: Function, param: str, schema: Json) -> str:
    """Those that the schema lists or requires, in its order, or any if it names none."""
    writer.given.append(Rule(param, schema))  # Tried whole first, so that a refusal names the right place.
    listed, required = schema.get("properties", {}), schema.get("required", [])
    if not (isinstance(listed, dict) and isinstance(required, list)):
        raise RequestError(f"The schema in {param} has invalid properties or required.", param=param)
    others = schema.get("additionalProperties", True)
    unenforced = schema.keys() - _XML_KEYWORDS | ({"additionalProperties"} if isinstance(others, dict) else set())
    if function.strict and unenforced:
        message = (
            f"The schema in {param} cannot be enforced: this model's calls cannot be held to {min(unenforced)} at #."
        )
        raise RequestError(f"{message} Remove it, or set strict to false.", param=param)
    any_value = rf'{writer.text_until(END_PARAMETER)} "\n"'
    if not (names := list(dict.fromkeys([*listed, *map(str, required)]))):
        return rf"({literal(PARAMETER)} /[^<>\n]{{1,256}}>\n/ {any_value})*" if others is not False else ""
    written = []
    for name in names:
        kind, value, end = kind_of(function.parameters or {}, name), any_value, f"\n{END_PARAMETER}\n"
        if kind.words is not None:
            words = [*kind.words, *["null"] * ("null" in kind.types)]
            value = f"({' | '.join(literal(word + end) for word in words)})"
        elif not kind.is_bare and name in listed:
            value = f"{writer.matching(Rule(param, inner_schema(schema, listed[name])))} {literal(end)}"
        head = literal(f"{PARAMETER}{name}>\n")
        written.append(f"({head} {value}){'' if name in required else '?'}")
    return " ".join(written)
