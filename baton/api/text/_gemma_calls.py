"""Reads Gemma 4's calls, and turns their arguments into JSON.

They differ from JSON in that keys are bare, and strings stand unescaped between two of a token of their own.
"""

import json
import re
from collections.abc import Callable

import msgspec

from baton.api.text._call_json import Scanner
from baton.api.text._call_reader import MAX_HEAD, CallReader
from baton.api.text._formats import GEMMA, GEMMA_QUOTE
from baton.api.text._markers import MarkerWatch
from baton.api.text._xml_values import AS_JSON

CALL = "call:"

_HEAD = re.compile(rf"\s*{re.escape(GEMMA.opener)}\s*{CALL}(.*)")
_CLOSERS = {"{": "}", "[": "]"}


class GemmaReader(CallReader):
    """Strings stream as they are written. JSON's strings are taken too, since a grammar may ask for them."""

    _watch: MarkerWatch
    _scanner: Scanner
    _due: list[str]  # The brackets that have yet to come, innermost last.
    _word: list[str]  # A bare key or value so far.
    _expects_key: bool
    _separator: str  # Held until more follows, so that a last comma does no harm.

    def _after_opener(self, character: str) -> None:
        if character != "{" and len(self._held) < MAX_HEAD:
            self._held += character
        elif character == "{" and (head := _HEAD.fullmatch(self._held)) and self._open_call(head[1].strip(), "{"):
            self._due, self._word, self._expects_key, self._separator = ["}"], [], True, ""
            self._leave_string()
        else:
            self._give_up(character)

    def _outside_strings(self, character: str) -> None:
        text, marker = self._watch.push(character)
        for each in text:
            self._meet(each)
        if marker == GEMMA_QUOTE:
            self._open_string(self._in_string)
        elif marker:  # Models do forget the last brace.
            self._end_word()
            self.calls.extend("".join(reversed(self._due)))
            self._end_arguments(self._in_text)

    def _meet(self, character: str) -> None:
        if character == ":" and self._expects_key:
            self._end_word()
            self.calls.extend(": ")
            self._expects_key = False
        elif character == ",":
            self._end_word()
            self._separator, self._expects_key = ", ", self._due[-1] == "}"
        elif character == self._due[-1]:
            self._end_word()
            self.calls.extend(self._due.pop())
            self._separator, self._expects_key = "", False
            if not self._due:
                self._end_arguments(self._before_closer)
        elif self._word:
            self._word.append(character)
        elif character in _CLOSERS and not self._expects_key:
            self._write(character)
            self._due.append(_CLOSERS[character])
            self._expects_key = character == "{"
        elif character == '"':
            self._scanner = Scanner()
            self._scanner.scan(character)
            self._open_string(self._in_json_string)
        elif not character.isspace():
            self._word.append(character)

    def _open_string(self, read: Callable[[str], None]) -> None:
        self._end_word()
        self._write('"')
        self._watch, self._read = MarkerWatch((GEMMA_QUOTE,)), read

    def _in_string(self, character: str) -> None:
        text, end = self._watch.push(character)
        if text or end:
            self.calls.extend(json.dumps(text, ensure_ascii=False)[1:-1] + '"' * bool(end))
        if end:
            self._leave_string()

    def _in_json_string(self, character: str) -> None:
        self.calls.extend(character)
        self._scanner.scan(character)
        if not self._scanner.in_string:
            self._leave_string()

    def _leave_string(self) -> None:
        self._watch, self._read = MarkerWatch((GEMMA_QUOTE, GEMMA.closer)), self._outside_strings

    def _end_word(self) -> None:
        """A value that is no number, truth value or null stays a string, so that nothing is lost."""
        if word := "".join(self._word).strip():
            spelt = AS_JSON.get(word, word)
            self._write(spelt if not self._expects_key and _is_json(spelt) else json.dumps(word, ensure_ascii=False))
        self._word = []

    def _write(self, text: str) -> None:
        self.calls.extend(self._separator + text)
        self._separator = ""

    def _finish(self) -> None:
        if self._read == self._outside_strings:
            self._end_word()
        super()._finish()


def _is_json(word: str) -> bool:
    try:
        msgspec.json.decode(word, type=msgspec.Raw)
    except (msgspec.DecodeError, RecursionError):
        return False
    return True
