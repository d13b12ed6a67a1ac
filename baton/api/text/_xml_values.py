"""The values of a call in XML, which are bare text. Only the tool's schema says what type each has."""

import json
from typing import Any, NamedTuple

import msgspec

from baton.api.bodies import Json
from baton.api.text._schema import referred

_TYPE_NAMES = {
    str: "string",
    bool: "boolean",
    int: "number",
    float: "number",
    list: "array",
    dict: "object",
    type(None): "null",
}
_ANY_TYPE = frozenset(_TYPE_NAMES.values())
AS_JSON = {"True": "true", "False": "false", "None": "null"}  # The templates write these as Python does.
_NARROWING = {"pattern", "format", "minLength", "maxLength", "allOf", "not"}
_MAX_BRANCHES = 256  # References may form a cycle.


class ValueKind(NamedTuple):
    types: frozenset[str]
    # A grammar can hold bare text to a list of words, or leave it free. It holds any other value as JSON, so a string
    # with a pattern is then in quotes.
    is_bare: bool = False
    words: tuple[str, ...] | None = None

    def as_json(self, text: str, *, enforced: bool) -> str:
        """What does not fit the type stays a string, so that nothing is lost."""
        spelt = AS_JSON.get(text.strip(), text.strip())
        try:
            found = _TYPE_NAMES[type(msgspec.json.decode(spelt))]
        except (msgspec.DecodeError, RecursionError):
            found = ""
        is_json = (enforced and not self.is_bare) or (found in self.types and found != "string")
        return spelt if found and is_json and text not in (self.words or ()) else json.dumps(text, ensure_ascii=False)


def kind_of(parameters: Json, name: str) -> ValueKind:
    listed = parameters.get("properties")
    branches = [listed.get(name) if isinstance(listed, dict) else None]
    types: set[str] = set()
    words: list[str] = []
    is_narrowed = takes_any_text = False
    for at, branch in enumerate(branches):  # It grows meanwhile.
        if not isinstance(branch, dict) or at > _MAX_BRANCHES:
            return ValueKind(_ANY_TYPE)
        is_narrowed |= not _NARROWING.isdisjoint(branch)
        values, named = [branch["const"]] if "const" in branch else branch.get("enum"), branch.get("type")
        if isinstance(values, list):
            types.update(_TYPE_NAMES[type(value)] for value in values)
            words += [value for value in values if isinstance(value, str)]
        elif inner := _branches(parameters, branch):
            branches += inner
        elif named:
            own = {str(each).replace("integer", "number") for each in (named if isinstance(named, list) else [named])}
            types |= own
            takes_any_text |= "string" in own
        else:
            return ValueKind(_ANY_TYPE)
    is_bare = not is_narrowed and types - {"null"} == {"string"}
    return ValueKind(frozenset(types), is_bare, tuple(words) if is_bare and not takes_any_text else None)


def _branches(parameters: Json, schema: Json) -> list[Any]:
    if not isinstance(reference := schema.get("$ref"), str):
        return [
            each for key in ("anyOf", "oneOf", "allOf") if isinstance(schema.get(key), list) for each in schema[key]
        ]
    return [referred(parameters, reference)]
