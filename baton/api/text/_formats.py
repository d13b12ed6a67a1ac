"""How each family of models writes its tool calls and its thoughts."""

import re
from enum import Enum, auto
from typing import NamedTuple


class Syntax(Enum):
    OBJECT = auto()  # {"name": ..., "arguments": {...}}
    LIST = auto()  # All of a turn's objects in one JSON list.
    NAMED = auto()  # name[ARGS]{...}
    XML = auto()  # <function=name><parameter=key>value</parameter></function>
    BARE_KEYS = auto()  # call:name{key:<|"|>value<|"|>}
    CHANNELS = auto()  # A message whose header names the function.


class CallFormat(NamedTuple):
    syntax: Syntax
    opener: str  # If empty, calls can only make up the whole answer.
    closer: str = ""
    inner_markers: tuple[str, ...] = ()
    key: str = "arguments"  # Of an object.
    other_openers: tuple[str, ...] = ()  # Which some of the family's models write, whatever their template asks for.


class ThoughtFormat(NamedTuple):
    opener: str
    closer: str
    padding: str = ""  # Inside an empty thought, and after it.
    answer_opener: str = ""  # Around what follows a thought.
    answer_closer: str = ""

    @property
    def empty(self) -> str:
        return f"{self.opener}{self.padding}{self.closer}{self.padding}"


LLAMA_CALL_TOKEN = "<|python_tag|>"  # Some Llama 3 models put it before a call.
MISTRAL_CALLS, MISTRAL_ID, MISTRAL_ARGUMENTS = "[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"
# Harmony's. A message is START, a header with a CHANNEL, MESSAGE, a text, and END unless it ends the answer.
START, CHANNEL, CONSTRAIN, MESSAGE, END = "<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>"
HARMONY_STOPS = "<|return|>", "<|call|>"
GEMMA_QUOTE, GEMMA_RESULT, GEMMA_CHANNEL = '<|"|>', "<|tool_response>", "<|channel>"

HERMES = CallFormat(Syntax.OBJECT, "<tool_call>", "</tool_call>")
LLAMA = CallFormat(Syntax.OBJECT, "", ";", key="parameters")
GRANITE = CallFormat(Syntax.LIST, "<|tool_call|>", other_openers=("<tool_call>",))
PHI = CallFormat(Syntax.LIST, "<|tool_call|>", "<|/tool_call|>")
MISTRAL_LIST = CallFormat(Syntax.LIST, MISTRAL_CALLS)
MISTRAL_NAMED = CallFormat(Syntax.NAMED, MISTRAL_CALLS, inner_markers=(MISTRAL_ID, MISTRAL_ARGUMENTS))
QWEN_XML = CallFormat(Syntax.XML, "<tool_call>", "</tool_call>")
GEMMA = CallFormat(Syntax.BARE_KEYS, "<|tool_call>", "<tool_call|>", inner_markers=(GEMMA_QUOTE,))
HARMONY = CallFormat(Syntax.CHANNELS, "", inner_markers=(START, CHANNEL, CONSTRAIN, MESSAGE, END))

THINK_TAGS = ThoughtFormat("<think>", "</think>", "\n\n")
GRANITE_TAGS = THINK_TAGS._replace(answer_opener="<response>", answer_closer="</response>")
GRANITE_PROSE = ThoughtFormat("Here is my thought process:", "Here is my response:", "\n")
MISTRAL_THOUGHT = ThoughtFormat("[THINK]", "[/THINK]")
GEMMA_THOUGHT = ThoughtFormat(f"{GEMMA_CHANNEL}thought", "<channel|>")
HARMONY_THOUGHT = ThoughtFormat(f"{CHANNEL}analysis{MESSAGE}", f"{END}{START}assistant")


def split_at_tags(marker: str) -> list[str]:
    """A marker may be a token and then a word."""
    return [part for part in re.split("(<[^<>]+>)", marker) if part]


class Thought(Enum):
    NONE = auto()
    OPTIONAL = auto()  # The model may open one.
    OPEN = auto()  # The prompt has opened one.
