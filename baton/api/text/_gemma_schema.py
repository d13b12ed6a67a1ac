"""Gemma 4's template and syntax know neither references nor unions, which is how pydantic writes most parameters."""

from typing import Any

import msgspec

from baton.api.bodies import Json
from baton.api.text._schema import referred

NOTES = {"title", "description", "default", "examples", "$defs", "definitions", "$schema", "x-guidance"}

_MOST_INLINED_BYTES = 256 << 10  # In all of a request's tools, since each reference may double a schema.
_NULL = {"type": "null"}


def unwrapped(whole: Json, schema: Json) -> tuple[Any, bool]:
    """The one schema that this refers to or joins with null, or else None. With it, whether null is allowed too."""
    rules, kinds, branches = schema.keys() - NOTES, schema.get("type"), schema.get("anyOf")
    if rules == {"$ref"}:
        return referred(whole, str(schema["$ref"])), False
    if rules == {"anyOf"} and isinstance(branches, list) and len(branches) == 2 and _NULL in branches:
        return branches[1 - branches.index(_NULL)], True
    if isinstance(kinds, list) and len(kinds) == 2 and "null" in kinds:
        inner = schema | {"type": kinds[1 - kinds.index("null")]}
        if isinstance(words := schema.get("enum"), list):
            return inner | {"enum": [word for word in words if word is not None]}, None in words
        return inner, True
    return None, False


def with_plain_parameters(tools: list[Json]) -> list[Json]:
    """For the template, which would show the model no type and no fields for such a parameter."""
    left = _MOST_INLINED_BYTES

    def plain(whole: Json, schema: Any, followed: frozenset[str] = frozenset()) -> Any:
        nonlocal left
        if not isinstance(schema, dict):
            return schema
        inner, nullable = unwrapped(whole, schema)
        if isinstance(inner, dict) and isinstance(reference := schema.get("$ref"), str):
            if reference in followed or left < 0 or (left := left - len(msgspec.json.encode(inner))) < 0:
                return schema
            followed |= {reference}
        if isinstance(inner, dict):
            own = {key: schema[key] for key in ("description",) if key in schema}
            return plain(whole, inner, followed) | own | ({"nullable": True} if nullable else {})
        if isinstance(listed := schema.get("properties"), dict):
            schema = schema | {"properties": {name: plain(whole, each, followed) for name, each in listed.items()}}
        return schema | {"items": plain(whole, schema["items"], followed)} if "items" in schema else schema

    def fitted(function: Json) -> Json:
        parameters = function.get("parameters")
        return function | {"parameters": plain(parameters, parameters)} if parameters else function

    return [tool | {"function": fitted(tool["function"])} for tool in tools]
