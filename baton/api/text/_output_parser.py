"""Splits a chat's text, as it comes, into reasoning, content and tool calls. How it is cut never changes the result."""

from typing import NamedTuple, Protocol

from baton.api.text._call_json import MAX_HELD_SPACE
from baton.api.text._call_reader import CallPiece, CallReader, Calls, openers_of
from baton.api.text._detokenizer import partial_start
from baton.api.text._formats import (
    HARMONY,
    HERMES,
    THINK_TAGS,
    CallFormat,
    Syntax,
    Thought,
    ThoughtFormat,
    split_at_tags,
)
from baton.api.text._gemma_calls import GemmaReader
from baton.api.text._harmony import HarmonyReader
from baton.api.text._json_calls import NamedReader, ObjectReader
from baton.api.text._tools import Toolset
from baton.api.text._xml_calls import XmlReader


class AnswerReader(Protocol):
    calls: Calls

    @property
    def is_thinking(self) -> bool: ...

    def push(self, text: str, *, last: bool) -> tuple[str, str, list[CallPiece]]:
        """Return more of the reasoning, of the content and of the calls."""


class AnswerForm(NamedTuple):
    """What an answer may hold besides content."""

    thought: Thought = Thought.NONE
    tools: Toolset | None = None
    call_format: CallFormat = HERMES
    thought_format: ThoughtFormat = THINK_TAGS
    continues: bool = False  # The prompt ends in the midst of the content.
    is_free: bool = False  # Of any grammar. Under one, a call outside the format would have escaped its rules.

    @property
    def markers(self) -> list[str]:
        """What the readers look for, and so must be shown even where it is a special token."""
        calls, thoughts = self.call_format, self.thought_format
        if calls is HARMONY:
            return list(calls.inner_markers)
        thought = [] if self.thought is Thought.NONE else [*split_at_tags(thoughts.opener), thoughts.closer]
        call = [*openers_of(calls, self.is_free), calls.closer, *calls.inner_markers] if self.tools else []
        return thought + call

    def reader(self) -> AnswerReader | None:
        """Return None if all of the answer is content."""
        if self.call_format is HARMONY:
            names = self.tools.by_name if self.tools else {}
            return HarmonyReader(names, self.thought, continues=self.continues, lenient=self.is_free)
        if self.thought is Thought.NONE and not self.tools:
            return None
        return _ThoughtThenCalls(ThoughtReader(self.thought, self.thought_format), self._call_reader())

    def _call_reader(self) -> CallReader | None:
        if not self.tools:
            return None
        if self.call_format.syntax is Syntax.XML:
            return XmlReader(self.call_format, self.tools.by_name, lenient=self.is_free, required=self.tools.required)
        kind = {Syntax.NAMED: NamedReader, Syntax.BARE_KEYS: GemmaReader}.get(self.call_format.syntax, ObjectReader)
        return kind(self.call_format, self.tools.by_name, lenient=self.is_free)


class ThoughtReader:
    """A thought can only lead the answer. The white space after it is dropped, and so are any tags around the rest."""

    def __init__(self, thought: Thought, thought_format: ThoughtFormat) -> None:
        self.thought = thought
        self._format = thought_format
        self._held = ""
        self._after_thought = self._in_tags = False

    def push(self, text: str, *, last: bool) -> tuple[str, str]:
        """Return more of the reasoning, and more of what follows it."""
        text, self._held, reasoning = self._held + text, "", ""
        opener, closer, _, answer_opener, answer_closer = self._format
        if self.thought is Thought.OPTIONAL:
            start = text.lstrip()
            if len(text) - len(start) > MAX_HELD_SPACE:
                self.thought = Thought.NONE
            elif start.startswith(opener):
                self.thought, text = Thought.OPEN, start.removeprefix(opener)
            elif opener.startswith(start) and not last:
                self._held = text
                return "", ""
            else:
                self.thought = Thought.NONE
        if self.thought is Thought.OPEN:
            reasoning, ended, text = text.partition(closer)
            if not ended:
                return self._hold_start(closer, reasoning, last), ""
            self.thought, self._after_thought = Thought.NONE, True
        if self._after_thought:
            text = text.lstrip()
            if answer_opener and text.startswith(answer_opener):
                text, self._in_tags = text.removeprefix(answer_opener), True
            elif answer_opener.startswith(text) and not last:
                self._held = text
                return reasoning, ""
            self._after_thought = False
        if self._in_tags:
            text, ended, rest = text.partition(answer_closer)
            text, self._in_tags = text + rest if ended else self._hold_start(answer_closer, text, last), not ended
        return reasoning, text

    def _hold_start(self, marker: str, text: str, last: bool) -> str:
        safe = len(text) if last else partial_start(text, marker)
        self._held = text[safe:]
        return text[:safe]


class _ThoughtThenCalls:
    def __init__(self, thoughts: ThoughtReader, rest: CallReader | None) -> None:
        self.calls = rest.calls if rest else Calls()
        self._thoughts = thoughts
        self._rest = rest

    @property
    def is_thinking(self) -> bool:
        return self._thoughts.thought is Thought.OPEN

    def push(self, text: str, *, last: bool) -> tuple[str, str, list[CallPiece]]:
        reasoning, text = self._thoughts.push(text, last=last)
        content, pieces = self._rest.push(text, last=last) if self._rest else (text, [])
        return reasoning, content, pieces
