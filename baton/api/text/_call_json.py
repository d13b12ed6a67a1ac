"""The JSON object of a tool call, as a model writes it."""

import re

import msgspec

from baton.api.bodies import Json

# Text is held back only so far, since each new character copies it. Past that it is content.
MAX_HELD_SPACE, MAX_HELD_OBJECT = 256, 1 << 16

_FIRST_KEY = re.compile(r'\{\s*"(?:name|type|id|arguments|parameters)"\s*:')


class Scanner:
    """Follows one object's strings and nesting, from its opening brace."""

    def __init__(self) -> None:
        self.depth = 0
        self.in_string = self._escaped = self._seen_key = False

    def scan(self, character: str) -> bool:
        """Return whether the character lies outside every string."""
        if self.in_string:
            self.in_string = self._escaped or character != '"'
            self._escaped = not self._escaped and character == "\\"
            return False
        self.in_string = character == '"'
        self.depth += (character in "{[") - (character in "}]")
        return not self.in_string

    def rules_out_call(self, text: str, start: int) -> bool:
        """Ask after each character outside the strings, so that an answer in JSON is not held back to its end."""
        if self._seen_key or not text.endswith(":"):
            return False
        self._seen_key = True
        return not _FIRST_KEY.fullmatch(text, start)


def decode(text: str) -> Json:
    try:
        return msgspec.json.decode(text, type=Json)
    except (msgspec.DecodeError, RecursionError):
        return {}


def arguments_of(call: Json) -> str | None:
    arguments = call.get("arguments", call.get("parameters", {} if len(call) == 1 else None))
    return msgspec.json.encode(arguments).decode() if isinstance(arguments, dict) else None
