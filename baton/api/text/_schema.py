"""Fits a JSON schema to what llguidance can enforce, and finds the place of what it cannot."""

import json
import re
from collections.abc import Callable, Iterable
from functools import partial
from itertools import groupby, takewhile
from operator import eq
from typing import Any

from baton.api.bodies import MAX_OPTIONAL_PROPERTIES, Json
from baton.core import RequestError

# With free white space, a weak model can write nothing else until its limit.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}

_BRANCHES = "anyOf", "oneOf", "allOf"
_WITH_NAMED_SCHEMAS = {"properties", "patternProperties", "dependentSchemas", "$defs", "definitions"}
_WITH_SCHEMAS = {*_BRANCHES, "items", "prefixItems", "additionalItems", "additionalProperties"}
_ALWAYS_TRUE: dict[str, tuple[object, ...]] = {"uniqueItems": (False,), "propertyNames": ({"type": "string"}, {}, True)}
_UNION_DEPTH = 8
# Look-arounds, word boundaries and back-references.
_IRREGULAR = re.compile(r"\(\?<?[=!]|\\[bBk1-9]")


def for_llguidance(schema: Json, param: str, *, strict: bool, closed: bool = False) -> Json:
    """Unless it is `strict`, what cannot be enforced is left out. If `closed`, objects get only what they list."""
    copy: Json = json.loads(json.dumps(schema))
    widths = _Widths(dict(parts := _parts(copy)))
    for place, part in parts:
        for keyword, idle in _ALWAYS_TRUE.items():
            if part.get(keyword) in idle:
                del part[keyword]
        if closed and "properties" in part:
            part.setdefault("additionalProperties", False)
        if not strict:
            _loosen(part)
        if widths.widest(part) > MAX_OPTIONAL_PROPERTIES:
            message = (
                f"The schema in {param} has over {MAX_OPTIONAL_PROPERTIES} optional properties in a row, at {place}. "
                "Require some of them, or group them in objects."
            )
            raise RequestError(message, param=param)
    # This replaces the schema's own options, by which a strict one could ask for keywords to go unenforced.
    return copy | {"x-guidance": _LAYOUT | {"lenient": not strict}}


def inner_schema(schema: Json, inner: object) -> Json:
    """A part of a schema from `for_llguidance`, as a schema of its own."""
    own = inner if isinstance(inner, dict) else {"allOf": [inner]}
    if any("$ref" in part for _, part in _parts(own)):
        own = json.loads(json.dumps(own | {"$defs": {"whole": schema}}))
        for _, part in _parts(own):
            if str(part.get("$ref")).startswith("#"):
                part["$ref"] = f"#/$defs/whole{part['$ref'][1:]}"
    return {**own, "x-guidance": schema["x-guidance"]}


def referred(schema: Json, reference: str) -> Any:
    """What a `$ref` names within the schema, or None."""
    start, *steps = reference.split("/")
    target: Any = schema if start == "#" else None
    for step in steps:
        target = target.get(step) if isinstance(target, dict) else None
    return target


def explain(complaint: str, schema: Json) -> str:
    """Put llguidance's complaint in the schema's terms. It names no place, and advises options that no client has."""
    is_suspect: Callable[[Any], bool] | None = None
    if found := re.match(r'Unimplemented keys: \["(.*?)"', complaint):
        keyword, reason = found[1], "is not supported"
    elif found := re.match("Unknown format: (.*)", complaint):
        keyword, reason, is_suspect = "format", f"has the unknown value {found[1]!r}", partial(eq, found[1])
    elif complaint.startswith("oneOf"):
        keyword, reason = "oneOf", "has branches that may overlap, which only anyOf allows"
    elif complaint.startswith("min/maxProperties"):
        keyword = "minProperties" if any("minProperties" in part for _, part in _parts(schema)) else "maxProperties"
        reason = "is supported only where every listed property is required"
    elif "look-around" in complaint or "lookaround" in complaint or "backreference" in complaint:
        keyword, reason, is_suspect = "pattern", "has a look-around or a back-reference", _is_irregular
    else:
        return complaint
    uses = ((place, part[keyword]) for place, part in _parts(schema) if keyword in part)
    places = [place for place, value in uses if not is_suspect or is_suspect(value)]
    where = f" at {' or '.join(places[:3])}{' or elsewhere' * (len(places) > 3)}" if places else ""
    advice = "" if schema["x-guidance"]["lenient"] else ". Remove it, or set strict to false"
    return f"{keyword}{where} {reason}{advice}"


def _loosen(part: Json) -> None:
    """Drop what llguidance would refuse or get wrong, even when it is lenient."""
    if _is_irregular(part.get("pattern")):
        del part["pattern"]
    if any(optional := _optional(part)):
        # Of optional properties, it can count only to one, and only if there are no others.
        most = optional.count(False) + 1 if part.get("additionalProperties") is False else -1
        for keyword in "minProperties", "maxProperties":
            if isinstance(count := part.get(keyword), int) and count > most:
                del part[keyword]


def _is_irregular(pattern: object) -> bool:
    return isinstance(pattern, str) and bool(_IRREGULAR.search(re.sub(r"\\[\\(]", "", pattern)))


def _parts(schema: Json) -> list[tuple[str, Json]]:
    """The schema and those inside it, each with its place."""
    parts = [("#", schema)]
    for place, part in parts:  # It grows meanwhile.
        for keyword, value in part.items():
            inner: Iterable[tuple[str, object]] = ()
            if keyword in _WITH_NAMED_SCHEMAS and isinstance(value, dict):
                inner = ((f"/{name}", each) for name, each in value.items())
            elif keyword in _WITH_SCHEMAS and isinstance(value, list):
                inner = ((f"/{index}", each) for index, each in enumerate(value))
            elif keyword in _WITH_SCHEMAS:
                inner = [("", value)]
            parts += [(f"{place}/{keyword}{step}"[-200:], each) for step, each in inner if isinstance(each, dict)]
    return parts


class _Widths:
    """Counts the optional properties that could come next, since the work for a token grows with their square."""

    def __init__(self, by_place: dict[str, Json]) -> None:
        self._by_place = by_place
        self._at_start: dict[int, int] = {}

    def widest(self, part: Json) -> int:
        runs = (len(list(run)) for optional, run in groupby(_optional(part)) if optional)
        return max(self._first(part, _UNION_DEPTH), *runs, 0)

    def _first(self, part: object, depth: int) -> int:
        """At an object's start, the branches of a union add up."""
        if not (isinstance(part, dict) and depth):
            return 0
        if id(part) not in self._at_start:
            branches = [each for key in _BRANCHES if isinstance(part.get(key), list) for each in part[key]]
            branches.append(self._by_place.get(str(part.get("$ref"))))
            own = sum(takewhile(bool, _optional(part)))
            self._at_start[id(part)] = own + sum(self._first(each, depth - 1) for each in branches)
        return self._at_start[id(part)]


def _optional(part: Json) -> list[bool]:
    listed, required = part.get("properties"), part.get("required")
    names = set(map(str, required)) if isinstance(required, list) else set()
    return [name not in names for name in listed] if isinstance(listed, dict) else []
