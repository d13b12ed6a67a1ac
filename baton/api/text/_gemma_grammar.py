"""The grammar of a call's arguments in Gemma 4's syntax.

llguidance holds only JSON to a schema. So plain strings, lists and objects are written out here as the model has learnt
to write them, and any value with more rules than those is asked for in JSON.
"""

from baton.api.bodies import Json
from baton.api.text._answer_rule import Rule
from baton.api.text._formats import GEMMA_QUOTE
from baton.api.text._gemma_schema import NOTES, unwrapped
from baton.api.text._lark import LarkWriter, literal
from baton.api.text._schema import inner_schema

_OBJECT_RULES = {"type", "properties", "required", "additionalProperties"}
_MOST_DEPTH = 16
_NOT_IN_KEYS = '"<:,{}[]'
_ANY_KEY = r'/[^\s"<:,{}\[\]][^\n"<:,{}\[\]]{0,255}:/'
_ANY_WORD = r"/-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?|true|false|null/"


class GemmaArguments:
    def __init__(self, writer: LarkWriter, param: str, schema: Json) -> None:
        """`schema` is from `for_llguidance`."""
        self._writer = writer
        self._param = param
        self._whole = schema
        self._quote = writer.marker(GEMMA_QUOTE)
        self._string = f"{self._quote} {writer.text_until(GEMMA_QUOTE)}"
        self._referred: dict[str, str | None] = {}  # The rule for each `$ref` to a plain schema.

    def expression(self) -> str:
        self._writer.given.append(Rule(self._param, self._whole))  # Tried whole first, so a refusal names its place.
        return self._value(self._whole, 0)

    def _value(self, schema: object, depth: int) -> str:
        if plain := self._plain(schema, depth + 1):
            return plain
        return self._writer.matching(Rule(self._param, inner_schema(self._whole, schema) if depth else self._whole))

    def _plain(self, schema: object, depth: int) -> str | None:
        if depth > _MOST_DEPTH or not isinstance(schema, dict):
            return None
        rules, kind, words = schema.keys() - NOTES, schema.get("type"), schema.get("enum")
        inner, nullable = unwrapped(self._whole, schema)
        if inner:
            # In JSON, a model that finds its own quote barred may well write null instead.
            plain = (
                self._once(str(schema["$ref"]), inner, depth) if rules == {"$ref"} else self._plain(inner, depth + 1)
            )
            return f'({plain} | "null")' if plain and nullable else plain
        if rules == {"type"} and kind == "string":
            return self._string
        if rules - {"type"} == {"enum"} and kind in (None, "string") and _are_words(words):
            return f"{self._quote} ({' | '.join(map(literal, schema['enum']))}) {self._quote}"
        if rules == {"type", "items"} and kind == "array":
            return _listed("[", self._writer.rule(self._value(schema["items"], depth)), "]")
        if rules == {"type"} and kind == "object":
            return _listed("{", f"{_ANY_KEY} {self._any_value()}", "}")
        return self._object(schema, depth) if rules <= _OBJECT_RULES and kind == "object" else None

    def _once(self, reference: str, schema: object, depth: int) -> str | None:
        if reference not in self._referred:
            self._referred[reference] = None  # Within itself, it is asked for in JSON.
            plain = self._plain(schema, depth + 1)
            self._referred[reference] = plain and self._writer.rule(plain)
        return self._referred[reference]

    def _object(self, schema: Json, depth: int) -> str | None:
        """With only the keys that it lists, sorted as the template sorts them."""
        listed, required = schema.get("properties"), schema.get("required", [])
        if not (isinstance(listed, dict) and isinstance(required, list) and all(map(_is_bare, listed))):
            return None
        takes_others = schema.get("additionalProperties", not listed) is not False
        if takes_others or not set(map(str, required)) <= listed.keys():
            return None
        # From the last key back: what may come first from here on, and what may come after an earlier member.
        first, later = '"}"', '"}"'
        for name in sorted(listed, key=str.lower, reverse=True):
            member = self._writer.rule(f"{literal(name + ':')} {self._value(listed[name], depth)} {later}")
            first, later = (
                self._writer.rule(own if name in required else f"{own} | {without}")
                for own, without in ((member, first), (f'"," {member}', later))
            )
        return f'"{{" {first}'

    def _any_value(self) -> str:
        name = self._writer.next_rule
        nested = _listed("{", f"{_ANY_KEY} {name}", "}"), _listed("[", name, "]")
        return self._writer.rule(" | ".join([self._string, _ANY_WORD, *nested]))


def _listed(opener: str, item: str, closer: str) -> str:
    return f'"{opener}" ({item} ("," {item})*)? "{closer}"'


def _are_words(words: object) -> bool:
    return isinstance(words, list) and bool(words) and all(isinstance(w, str) and w and "<" not in w for w in words)


def _is_bare(key: str) -> bool:
    return bool(key) and key == key.strip() and not any(character in _NOT_IN_KEYS for character in key)
