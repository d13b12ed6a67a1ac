"""Writes the grammar that holds an answer to its rule and its `tool_choice`, in llguidance's Lark."""

import json
from typing import NamedTuple

from baton.api.text._answer_rule import Rule
from baton.api.text._call_grammar import calls
from baton.api.text._formats import CHANNEL, CONSTRAIN, END, HARMONY, MESSAGE, START, Thought
from baton.api.text._lark import LarkWriter, check_size
from baton.api.text._output_parser import AnswerForm
from baton.api.text._tokenizer import Tokenizer
from baton.core import RequestError


class Constraint(NamedTuple):
    lark: str
    rules: list[Rule]  # What the client wrote of it.
    param: str


def constrain(rule: Rule | None, form: AnswerForm, tokenizer: Tokenizer) -> Constraint | None:
    """Return None if the model may write anything."""
    tools = form.tools
    if rule is None and not (tools and tools.enforced):
        return None
    param = rule.param if rule and not tools else "tools"
    if tokenizer.vocabulary is None:
        raise RequestError(f"{param} cannot be enforced: llguidance cannot read this model's tokenizer.", param=param)
    writer = LarkWriter(tokenizer, param)
    takes_text = not (tools and tools.required)
    text = (writer.matching(rule) if rule else "TEXT") if takes_text else None
    call = calls(writer, form.call_format, tools, after_text=text == "TEXT") if tools else None
    lark = writer.finish((_messages if form.call_format is HARMONY else _answer)(writer, form, text, call))
    if rule and rule in writer.given and isinstance(rule.source, str):
        lark = _joined(lark, rule.source)
    check_size(len(lark), param)
    return Constraint(lark, writer.given, param)


def with_translation(grammar: str, lark: str) -> str:
    """Put `lark` in the place of the client's GBNF."""
    return _joined(json.loads(grammar)["grammars"][0]["lark_grammar"], lark)


def _joined(main: str, clients: str) -> str:
    """The client's grammar stays a text of its own, so that its names and brackets cannot reach into the rest."""
    return json.dumps({"grammars": [{"lark_grammar": main}, {"name": "clients", "lark_grammar": clients}]})


def _answer(writer: LarkWriter, form: AnswerForm, text: str | None, call: str | None) -> str:
    if call and text == "TEXT" and not form.call_format.opener:  # Whatever starts with a brace is read as a call.
        text = r"/\s*([^\s{](?s:.*))?/"
    thought = ""
    if form.thought is not Thought.NONE:
        thought = rf"{writer.text_until(form.thought_format.closer)} /\n{{1,2}}/?"
    if form.thought is Thought.OPTIONAL:
        thought = f"({writer.marker(form.thought_format.opener)} {thought})?"
    return f"{thought} ({' | '.join(filter(None, [text, call]))})"


def _messages(writer: LarkWriter, form: AnswerForm, text: str | None, call: str | None) -> str:
    """Harmony's: a thought, and then the final message or a call."""
    channel, message, start = writer.marker(CHANNEL), writer.marker(MESSAGE), f'{writer.marker(START)} "assistant"'
    if form.continues:
        return " | ".join(filter(None, [text, call and f"{writer.marker(END)} {start} ({call})"]))
    rest = f"{writer.text_until(END)} {start}"
    thought = {Thought.NONE: "", Thought.OPEN: rest, Thought.OPTIONAL: f'({channel} "analysis" {message} {rest})?'}
    if call and text == "TEXT":
        call = f'({channel} "commentary" {message} {rest})? ({call})'
    final = text and f'{channel} "final" (" " {writer.marker(CONSTRAIN)} "json")? {message} {text}'
    return f"{thought[form.thought]} ({' | '.join(filter(None, [final, call]))})"
