"""What a chat template takes and writes, as found by giving it small chats."""

import re
from collections.abc import Callable
from typing import Any

from baton.api.bodies import Json
from baton.api.text import _formats as formats
from baton.api.text._formats import CallFormat, ThoughtFormat

THINKING_SWITCHES = "enable_thinking", "thinking"  # Qwen's name, and Granite's and DeepSeek's.
HELLO: Json = {"role": "user", "content": "Hello"}

_ID = "123456789"  # Mistral's templates take no other length.
_RESULT: Json = {"role": "tool", "tool_call_id": _ID, "content": "result_probe"}
_OBJECT = r'\{{\s*"name":\s*"called_probe",\s*"{}":\s*\{{\s*"a"'
_WRITTEN_CALLS = {
    formats.HERMES: r"<tool_call>\s*" + _OBJECT.format("arguments"),
    formats.LLAMA: _OBJECT.format("parameters"),
    formats.MISTRAL_LIST: r"\[TOOL_CALLS]\s*\[" + _OBJECT.format("arguments"),
    formats.MISTRAL_NAMED: r"\[TOOL_CALLS]called_probe(\[CALL_ID]\w+)?\[ARGS]",
    formats.QWEN_XML: r"<function=called_probe>\s*<parameter=a>",
    formats.GEMMA: r"<\|tool_call>call:called_probe\{a:",
    formats.HARMONY: r"to=functions\.called_probe",
}
_THOUGHTS = (
    formats.GRANITE_TAGS,
    formats.THINK_TAGS,
    formats.MISTRAL_THOUGHT,
    formats.GRANITE_PROSE,
    formats.GEMMA_THOUGHT,
)


class Traits:
    def __init__(self, apply: Callable[..., str], source: str) -> None:
        """`apply` renders turns, and `source` is the template's text."""
        self._apply = apply
        self.call_format, self.lists_tools, self.writes_calls = self._find_call_format()
        self.thought_format = self._find_thought_format(source)
        bare_tool = {"type": "function", "function": {"name": "bare_probe"}}
        self.takes_bare_tools = bool(self._try([HELLO], tools=[bare_tool]))
        self.takes_parallel_calls = "second_probe" in self._try([HELLO, _calling("first_probe", "second_probe")])
        self.takes_empty_answers = bool(self._try([HELLO, {"role": "assistant", "content": ""}, HELLO]))
        self.takes_repeated_roles = bool(self._try([HELLO, HELLO]))
        self.shows_results = "result_probe" in self._try([HELLO, _calling("called_probe"), _RESULT])
        first, second, third = ({"role": "system", "content": f"probe_{number}"} for number in range(3))
        self.shows_system = "probe_0" in self._try([first, HELLO])
        text = self._try([first, second, HELLO, {"role": "assistant", "content": "Hi"}, third, HELLO])
        self.shows_every_system = all(f"probe_{number}" in text for number in range(3))
        text = self._try([first, HELLO, _calling("called_probe"), _RESULT])
        self.drops_system_after_results = bool(text) and "probe_0" not in text
        on, off = (self._try([HELLO], **dict.fromkeys(THINKING_SWITCHES, value)) for value in (True, False))
        self.has_thinking_switch = on != off
        text = self._try([HELLO, {"role": "assistant", "content": "answer_probe"}], add_generation_prompt=False)
        self.after_answer = text.partition("answer_probe")[2].lstrip()

    def _try(self, turns: list[Json], /, **options: Any) -> str:
        """The prompt, or nothing if the template rejects the messages."""
        try:
            return self._apply(turns, **{"add_generation_prompt": True} | options)
        except Exception:  # A template is a program, and can raise anything.
            return ""

    def _find_call_format(self) -> tuple[CallFormat, bool, bool]:
        """With the format, return whether the template lists the tools, and whether it writes past calls."""
        tools = [{"type": "function", "function": _function(name)} for name in ("called_probe", "offered_probe")]
        text = self._try([HELLO, _calling("called_probe")], tools=tools)
        if "offered_probe" in text:
            for call_format, written in _WRITTEN_CALLS.items():
                if re.search(written, text):
                    return call_format, True, True
            for call_format in formats.GRANITE, formats.HERMES:  # Granite's and SmolLM3's only ask for their format.
                if call_format.opener in text and "value_probe" not in text:
                    return call_format, True, False
        is_phi = "<|tool|>offered_probe" in self._try([{"role": "system", "content": "", "tools": "offered_probe"}])
        return formats.PHI if is_phi else formats.HERMES, False, False

    def _find_thought_format(self, source: str) -> ThoughtFormat | None:
        if self.call_format is formats.HARMONY:
            return formats.HARMONY_THOUGHT
        return next((each for each in _THOUGHTS if each.closer in source and each.answer_closer in source), None)


def _calling(*names: str) -> Json:
    functions = ({"name": name, "arguments": {"a": "value_probe"}} for name in names)
    calls = [{"id": _ID, "type": "function", "function": function} for function in functions]
    return {"role": "assistant", "content": "", "tool_calls": calls}


def _function(name: str) -> Json:
    parameters = {"type": "object", "properties": {"a": {"type": "string", "description": "A word."}}}
    return {"name": name, "description": "A function.", "parameters": parameters}
