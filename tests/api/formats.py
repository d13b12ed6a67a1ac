"""For each format of calls, a small template that Baton must know it by, and a model's way of writing calls in it."""

import json
from collections.abc import Callable
from typing import NamedTuple

from baton.api.text import _formats as formats
from tests.api.chats import hermes_call, llama_call
from tests.tokenizer import HERMES_TEMPLATE, LLAMA_TEMPLATE

MARKERS = [
    *("<think>", "</think>", "<tool_call>", "</tool_call>", "<|python_tag|>", "<|tool_call|>", "<|/tool_call|>"),
    *("[THINK]", "[/THINK]", "[TOOL_CALLS]", "[CALL_ID]", "[ARGS]", *formats.HARMONY.inner_markers, "<|call|>"),
    *("<|tool_call>", "<tool_call|>", '<|"|>', "<|tool_response>", "<|channel>", "<channel|>"),
]
_PROPERTIES = {
    "text": {"type": "string"},
    "digits": {"type": "string"},
    "count": {"type": "integer"},
    "done": {"type": "boolean"},
    "owner": {"anyOf": [{"type": "string"}, {"type": "null"}]},
    "tags": {"type": "array", "items": {"$ref": "#/$defs/tag"}},
    "tag": {"$ref": "#/$defs/tag"},
    "more": {"type": "object"},
}
_PARAMETERS = {"type": "object", "properties": _PROPERTIES, "$defs": {"tag": {"enum": ["1", "b"]}}}
NOTE = {"type": "function", "function": {"name": "note", "parameters": _PARAMETERS}}
NOTED = {
    "text": '\n  é "}]" \\ </tool_call> </parameter> [ARGS]\n',
    "digits": "12",
    "count": 12,
    "done": True,
    "owner": None,
    "tags": ["1"],
    "tag": "1",
    "more": {"a": [1.5, False]},
}


class Family(NamedTuple):
    call_format: formats.CallFormat
    template: str
    write: Callable[[str, dict], str]
    thought: str = ""  # Of the text "hm".
    before_text: str = ""


def _template(call, head="{{ tools | tojson if tools }}"):
    calls = "{% for c in m.tool_calls %}{% set f = c.function %}" + call + "{% endfor %}"
    return head + "{% for m in messages %}{{ m.role }}: {{ m.content }}" + calls + ";{% endfor %}assistant:"


def _listing(opener, closer=""):
    return lambda name, arguments: f"{opener}{json.dumps([{'name': name, 'arguments': arguments}])}{closer}"


def xml_call(name, arguments):
    values = {key: value if isinstance(value, str) else json.dumps(value) for key, value in arguments.items()}
    parameters = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in values.items())
    return f"<tool_call>\n<function={name}>\n{parameters}</function>\n</tool_call>"


def harmony_call(name, arguments):
    return f"<|channel|>commentary to=functions.{name} <|constrain|>json<|message|>{json.dumps(arguments)}"


def gemma_call(name, arguments):
    def written(value):
        if isinstance(value, dict):
            return "{" + ",".join(f"{key}:{written(value[key])}" for key in sorted(value)) + "}"
        if isinstance(value, list):
            return f"[{','.join(map(written, value))}]"
        return f'<|"|>{value}<|"|>' if isinstance(value, str) else json.dumps(value)

    return f"<|tool_call>call:{name}{written(arguments)}<tool_call|>"


FAMILIES = {
    "hermes": Family(formats.HERMES, HERMES_TEMPLATE, hermes_call, "<think>hm</think>"),
    "smollm3": Family(formats.HERMES, _template("", "Use <tool_call> for {{ tools | tojson }}"), hermes_call),
    "llama": Family(formats.LLAMA, LLAMA_TEMPLATE, llama_call),
    "granite": Family(formats.GRANITE, _template("", "<|tool_call|> {{ tools | tojson }}"), _listing("<|tool_call|>")),
    "phi": Family(
        formats.PHI,
        _template("", "{{ '<|tool|>' + messages[0].tools if messages[0].tools }}"),
        _listing("<|tool_call|>", "<|/tool_call|>"),
    ),
    "mixtral": Family(formats.MISTRAL_LIST, _template("[TOOL_CALLS] [{{ f | tojson }}]"), _listing("[TOOL_CALLS] ")),
    "ministral": Family(
        formats.MISTRAL_NAMED,
        "{# [/THINK] #}" + _template("[TOOL_CALLS]{{ f.name }}[ARGS]{{ f.arguments | tojson }}"),
        lambda name, arguments: f"[TOOL_CALLS]{name}[ARGS]{json.dumps(arguments)}",
        "[THINK]hm[/THINK]",
    ),
    "xml": Family(
        formats.QWEN_XML,
        _template("<function={{ f.name }}>{% for k, v in f.arguments | items %}<parameter={{ k }}>{{ v }}{% endfor %}"),
        xml_call,
    ),
    "gemma": Family(
        formats.GEMMA,
        "{# <channel|> #}" + _template("<|tool_call>call:{{ f.name }}{a:{{ f.arguments }}}"),
        gemma_call,
        "<|channel>thoughthm<channel|>",
    ),
    "harmony": Family(
        formats.HARMONY,
        _template("to=functions.{{ f.name }} {{ f.arguments | tojson }}"),
        harmony_call,
        "<|channel|>analysis<|message|>hm<|end|><|start|>assistant",
        "<|channel|>final<|message|>",
    ),
}
