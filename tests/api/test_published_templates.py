"""Chats through the templates of published models."""

import json
import os
import re
from functools import cache
from itertools import pairwise
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from baton.api.text import Thought
from baton.api.text import _formats as formats
from tests.api.chats import CLOCK, USER, WEATHER, prepare, read, served
from tests.api.formats import NOTE, NOTED

FOLDER = Path(os.environ.get("TRACE_DATA", ""), "templates")
NAMES = sorted(path.stem for path in FOLDER.glob("*.jinja"))
R1, QWEN3, LLAMA = "deepseek-ai-DeepSeek-R1-Distill-Llama-8B", "Qwen-Qwen3-0.6B", "meta-llama-Llama-3.1-8B-Instruct"
THINKERS = R1, QWEN3, "Qwen3.5-4B", "HuggingFaceTB-SmolLM3-3B"

pytestmark = pytest.mark.skipif(not NAMES, reason="TRACE_DATA names no folder with templates/")


GPT_OSS, NEMO = "openai-gpt-oss-120b", "mistralai-Mistral-Nemo-Instruct-2407"
MINISTRAL, GRANITE = "mistralai-Ministral-3-14B-Reasoning-2512", "ibm-granite-granite-3.3-2B-Instruct"
GEMMA, QWEN35 = "google-gemma-4-31B-it", "Qwen3.5-4B"
FORMATS = dict.fromkeys(NAMES, formats.HERMES) | {
    LLAMA: formats.LLAMA,
    GPT_OSS: formats.HARMONY,
    NEMO: formats.MISTRAL_LIST,
    MINISTRAL: formats.MISTRAL_NAMED,
    GRANITE: formats.GRANITE,
    "Qwen3-Coder": formats.QWEN_XML,
    QWEN35: formats.QWEN_XML,
    GEMMA: formats.GEMMA,
}
WITH_CALLS = [name for name in NAMES if name != R1]
TURN_END = re.compile(r"</s>|<\|(im_end|eot_id|end_of_text|end|call)\|>|<\|tool_response>")


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    @cache
    def model_of(name):
        return served(tmp_path_factory.mktemp("model"), (FOLDER / f"{name}.jinja").read_text(), max_model_len=8192)

    return model_of


@pytest.fixture(scope="module")
def render(load):
    def prompt_and_thought(name, **fields):
        job = prepare(load(name), **fields)
        return load(name).tokenizer.decode(job.requests[0].prompt), job.form.thought

    return prompt_and_thought


def calling(*arguments):
    functions = ({"name": "weather", "arguments": each} for each in arguments)
    calls = [{"id": f"call_{at}", "type": "function", "function": each} for at, each in enumerate(functions)]
    return {"role": "assistant", "content": None, "tool_calls": calls}


def result(at):
    return {"role": "tool", "tool_call_id": f"call_{at}", "content": f"MARK-result{at}"}


def marks(text):
    return re.findall(r"MARK-(\w+)", text)


@pytest.mark.parametrize("name", WITH_CALLS)
@settings(max_examples=10, deadline=None)
@given(cuts=st.lists(st.integers(0, 400)))
def test_a_call_that_a_template_writes_parses_back_however_it_is_cut(load, render, name, cuts):
    past = {"role": "assistant", "tool_calls": [{"id": "c", "function": {"name": "note", "arguments": NOTED}}]}
    asked = {"tools": [NOTE], "chat_template_kwargs": {"enable_thinking": True}}
    prompt, _ = render(name, **asked)
    whole, _ = render(name, messages=[USER, past], add_generation_prompt=False, **asked)
    assert whole.startswith(prompt)
    text, form = TURN_END.split(whole.removeprefix(prompt))[0], prepare(load(name), **asked).form
    assert form.call_format == FORMATS[name]
    edges = [0, *sorted(cuts), None]
    for pieces in [text], text, [text[start:end] for start, end in pairwise(edges)]:
        reasoning, content, calls = read(form, *pieces)
        found, wanted = (json.dumps(each, sort_keys=name == GEMMA) for each in (calls, [("note", NOTED)]))
        assert (reasoning.strip(), content, found) == ("", "", wanted)


@pytest.mark.parametrize("name", NAMES)
def test_every_kind_of_reply_is_valid_history(render, name):
    both = calling('{"city": "MARK-call0"}', '{"city": "MARK-call1"}')
    for turns, expected in (
        ([both, result(1), result(0)], {"call0", "call1", "result0", "result1"}),
        ([both | {"content": "On it."}, result(0), result(1), USER], {"call0", "call1", "result0", "result1"}),
        ([both | {"content": "On it.", "reasoning": "Hm."}, result(0)], {"call0", "call1", "result0"}),
        ([calling('{"city": "MARK-cut'), USER], {"cut"}),
        ([{"role": "assistant", "content": "<|channel|>final<|message|>MARK-said"}, USER], {"said"}),
        ([calling('{"city": "MARK-cut'), result(0)], {"cut", "result0"}),
        ([{"role": "assistant", "content": "", "reasoning": "Cut sh"}, USER], set()),
        ([{"role": "assistant", "content": ""}, USER], set()),
    ):
        assert set(marks(render(name, messages=[USER, *turns], tools=[WEATHER])[0])) == expected


def test_a_template_of_single_calls_gets_each_with_its_result(render):
    messages = [USER, calling('{"city": "MARK-call0"}', '{"city": "MARK-call1"}'), result(1), result(0)]
    assert marks(render(LLAMA, messages=messages, tools=[WEATHER])[0]) == ["call0", "result0", "call1", "result1"]


@pytest.mark.parametrize("name", NAMES)
def test_tools_and_every_system_message_reach_the_prompt(render, name):
    first, second, late = ({"role": "system", "content": f"MARK-{each}"} for each in ("first", "second", "late"))
    messages = [first, second, USER, {"role": "assistant", "content": "Hi"}, late, USER]
    text, _ = render(name, messages=messages, tools=[CLOCK])
    assert (marks(text), "clock" in text) == (["first", "second", "late"], True)


@pytest.mark.parametrize("name", NAMES)
def test_the_system_message_outlasts_a_round_of_calls(render, name):
    messages = [{"role": "system", "content": "MARK-system"}, USER, calling("{}"), result(0)]
    assert marks(render(name, messages=messages, tools=[WEATHER])[0]) == ["system", "result0"]


def test_mistral_gets_one_id_of_nine_characters_for_a_call_and_its_result(render):
    text, _ = render(NEMO, messages=[USER, calling("{}", "{}"), result(1), result(0)], tools=[WEATHER])
    first, second, *answered = re.findall(r'id": "([a-zA-Z0-9]{9})"', text)
    assert (first != second, answered) == (True, [second, first])


@pytest.mark.parametrize(
    ("name", "answer"),
    [
        (QWEN3, "<think>Hm</think>\n\nYes"),
        (GRANITE, "<think>Hm</think><response>Yes</response>"),
        (QWEN35, "Hm</think>\n\nYes"),
        (MINISTRAL, "[THINK]Hm[/THINK]Yes"),
        (GPT_OSS, "<|channel|>analysis<|message|>Hm<|end|><|start|>assistant<|channel|>final<|message|>Yes"),
    ],
)
def test_each_family_thinks_in_its_own_way(load, name, answer):
    assert read(prepare(load(name)).form, *answer) == ("Hm", "Yes", [])


@pytest.mark.parametrize(("name", "written"), [(MINISTRAL, "[THINK]Hm[/THINK]"), (GPT_OSS, "<|message|>Hm<|end|>")])
def test_the_thought_before_a_call_goes_back_to_the_model(render, name, written):
    assert written in render(name, messages=[USER, calling("{}") | {"reasoning": "Hm"}, result(0)], tools=[WEATHER])[0]


def test_gemma_thinks_only_when_asked(load, render):
    text, thought = render(GEMMA)
    assert (text.endswith("<|turn>model\n<|channel>thought\n<channel|>"), thought) == (True, Thought.NONE)
    form = prepare(load(GEMMA), reasoning_effort="high").form
    assert read(form, *"<|channel>thought\nHm\n<channel|>Yes", raw=True)[:2] == ("\nHm\n", "Yes")


def test_gemmas_turn_stays_open_after_a_result_until_the_user_speaks(render):
    call = calling("{}") | {"reasoning": "\nHm\n", "content": "On it."}
    text, _ = render(GEMMA, messages=[USER, call, result(0)], tools=[WEATHER])
    assert "<|channel>thought\nHm\nOn it.\n<channel|><|tool_call>" in text
    assert text.endswith("<tool_response|>")
    text, _ = render(GEMMA, messages=[USER, calling("{}"), result(0), USER], tools=[WEATHER])
    assert "<tool_response|><turn|>\n<|turn>user" in text


def test_gemma_is_shown_the_types_and_fields_behind_references_and_unions_with_null(render):
    place = {"type": "object", "properties": {"city": {"type": ["string", "null"]}, "in": {"$ref": "#/$defs/place"}}}
    stops = {"anyOf": [{"type": "array", "items": {"$ref": "#/$defs/place"}}, {"type": "null"}], "description": "Via"}
    parameters = {"type": "object", "properties": {"stops": stops}, "$defs": {"place": place}}
    text, _ = render(GEMMA, tools=[{"type": "function", "function": {"name": "f", "parameters": parameters}}])
    shown = "items:{properties:{city:{nullable:true,type:'STRING'},in:{type:''}},type:'OBJECT'},nullable:true"
    assert f"stops:{{description:'Via',{shown},type:'ARRAY'}}" in text.replace(formats.GEMMA_QUOTE, "'")


def test_gpt_oss_takes_any_effort_and_a_choice_with_any_default(render):
    text, thought = render(GPT_OSS, reasoning_effort="none")
    assert ("Reasoning: low" in text, text.endswith(formats.HARMONY_THOUGHT.empty), thought) == (
        True,
        True,
        Thought.NONE,
    )
    parameters = {"properties": {"days": {"type": "integer", "enum": [1, 7], "default": 7}}}
    tool = {"type": "function", "function": {"name": "f", "parameters": parameters}}
    assert "default: 7" in render(GPT_OSS, tools=[tool])[0]


@pytest.mark.parametrize("name", THINKERS)
def test_an_effort_of_none_turns_thinking_off(render, name):
    text, thought = render(name, reasoning_effort="none")
    assert (thought, text.count("<think>"), text.rstrip().endswith("</think>")) == (Thought.NONE, 1, True)
    assert render(name, reasoning_effort="high")[1] is not Thought.NONE


def test_the_effort_goes_to_the_template_unless_its_own_variables_say_otherwise(render):
    assert "Reasoning: low" in render("openai-gpt-oss-120b", reasoning_effort="low")[0]
    assert render(QWEN3, reasoning_effort="none", chat_template_kwargs={"enable_thinking": True}) == render(QWEN3)
    assert render(LLAMA, reasoning_effort="none") == render(LLAMA)


@pytest.mark.parametrize("name", THINKERS)
def test_a_message_that_is_continued_inside_its_thought_leaves_that_open(render, name):
    for begun, ending, expected in (
        ({"content": "<think>\nLet me"}, "<think>\nLet me", Thought.OPEN),
        ({"reasoning": "\nLet me"}, "<think>\nLet me", Thought.OPEN),
        ({"content": "<think>Hm</think>It is"}, "<think>Hm</think>It is", Thought.NONE),
        ({"content": "The tag <think> is"}, "The tag <think> is", Thought.NONE),
    ):
        text, thought = render(name, messages=[USER, {"role": "assistant"} | begun], continue_final_message=True)
        assert (text.endswith(ending), thought) == (True, expected)
        assert expected is Thought.NONE or "think>" not in text.removesuffix(ending)[-20:]
