"""Every family's calls and thoughts: how they are found, read, enforced and sent."""

import json
import random
from functools import cache

import jsonschema
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import AddedToken

from baton.api.text._gemma_schema import with_plain_parameters
from baton.api.text._lark import LarkWriter
from baton.core import RequestError
from tests.api.chats import (
    CITY,
    CLOCK,
    USER,
    WEATHER,
    allowed,
    guide_for,
    matches,
    prepare,
    read,
    schema_format,
    served,
)
from tests.api.formats import FAMILIES, MARKERS, NOTE, NOTED, gemma_call, harmony_call, xml_call
from tests.api.translations import MESSAGES, OSLO, RESPONSES, TOOLS, answer
from tests.tokenizer import EOS

STRICT = {"type": "function", "function": WEATHER["function"] | {"strict": True}}
FINAL, NEXT = FAMILIES["harmony"].before_text, "<|end|><|start|>assistant"
TICK = ("clock", {})

every_family = pytest.mark.parametrize("name", FAMILIES)
either_way = pytest.mark.parametrize("special", [True, False], ids=["tokens", "spelt"])


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    @cache
    def model_of(name, special=True):
        added = [AddedToken(each, special=True) for each in MARKERS if special]
        return served(tmp_path_factory.mktemp("model"), FAMILIES[name].template, added, max_model_len=4096)

    return model_of


def tool_of(parameters, strict=None):
    return {"type": "function", "function": {"name": "f", "parameters": parameters, "strict": strict}}


@every_family
def test_a_format_is_found_and_its_calls_come_back_and_go_into_history(load, name):
    family, model = FAMILIES[name], load(name)
    form, text = prepare(model, tools=[NOTE]).form, family.thought + family.write("note", NOTED)
    assert form.call_format == family.call_format
    assert read(form, text) == read(form, *text) == ("hm" * bool(family.thought), "", [("note", NOTED)])
    past = {"role": "assistant", "tool_calls": [{"function": {"name": "clock", "arguments": '{"a": "cut'}}]}
    job = prepare(model, messages=[USER, past, {"role": "tool", "content": "noon"}], tools=[NOTE])
    prompt = model.tokenizer.decode(job.requests[0].prompt)
    assert [word for word in ("digits", "clock", "cut", "noon") if word not in prompt] == []


@every_family
@settings(max_examples=40, deadline=None)
@given(data=st.data())
def test_any_answer_reads_the_same_however_it_is_cut(load, name, data):
    family = FAMILIES[name]
    call = family.thought + family.write("weather", OSLO)
    slices = st.tuples(st.integers(0, len(call)), st.integers(1, len(call))).map(lambda at: call[at[0] : sum(at)])
    pieces = data.draw(st.lists(slices | st.sampled_from([call, " ", "\n", *MARKERS]), min_size=1, max_size=6))
    form = prepare(load(name), tools=[WEATHER], parallel_tool_calls=data.draw(st.booleans())).form
    text = "".join(pieces)
    assert read(form, *pieces, raw=True) == read(form, text, raw=True) == read(form, *text, "", raw=True)


@every_family
def test_a_long_string_streams_as_it_is_written(load, name):
    reader = prepare(load(name), tools=[NOTE]).form.reader()
    start = FAMILIES[name].write("note", {"text": "MARK"}).partition("MARK")[0]
    assert reader.push(start, last=False)[2][0].name == "note"
    assert {reader.push("word ", last=False)[2][0].arguments for _ in range(100)} == {"word "}


@either_way
def test_granites_other_opener_starts_a_call_under_a_grammar_too(load, special):
    job = prepare(model := load("granite", special), tools=[STRICT])
    good, bad = (FAMILIES["granite"].write("weather", each).replace("|", "") for each in (OSLO, OSLO | {"days": 0}))
    assert (matches(model, job, good), matches(model, job, bad)) == (True, False)
    assert read(job.form, *good) == ("", "", [("weather", OSLO)])


@every_family
@either_way
def test_a_grammar_permits_only_the_answers_that_the_request_allows(load, name, special):
    family, model = FAMILIES[name], load(name, special)
    good, bad, tick = family.write("weather", OSLO), family.write("weather", OSLO | {"days": 0}), family.write(*TICK)
    prose, data = family.before_text + "Hi", family.before_text + json.dumps(OSLO)
    for fields, permitted in (
        ({"tool_choice": "required"}, [good, tick]),
        ({"tool_choice": CLOCK}, [tick]),
        ({"tools": [STRICT]}, [good, prose] + [data] * (name != "llama")),
        ({"response_format": schema_format(CITY)}, [good, bad, tick, data]),
    ):
        job = prepare(model, **{"tools": [WEATHER, CLOCK]} | fields)
        for thought in {"", family.thought}:
            assert [each for each in (good, bad, tick, prose, data) if matches(model, job, thought + each)] == permitted


@every_family
@either_way
def test_whatever_a_model_picks_within_the_grammar_is_read_as_valid_calls(load, name, special):
    model = load(name, special)
    job = prepare(model, tools=[WEATHER, CLOCK], tool_choice="required", reasoning_effort="none")
    for seed in range(8):
        guide, output, pick = guide_for(model, job), [], random.Random(seed).choice
        while (token := pick(allowed(guide, output))) not in job.requests[0].stop_token_ids:
            output.append(token)
        _, content, calls = read(job.form, model.tokenizer.decode([t for t in output if t not in job.hidden_tokens]))
        assert (content, bool(calls)) == ("", True)
        for function, arguments in calls:
            jsonschema.validate(arguments, CITY if function == "weather" else {"const": {}})


@every_family
def test_responses_and_messages_get_the_thought_and_the_call(load, name):
    family, model = FAMILIES[name], load(name)
    tokens = [*model.tokenizer.encode(family.thought + family.write("weather", OSLO)), EOS]
    *thoughts, call = answer(model, RESPONSES, {"tools": TOOLS[RESPONSES]}, tokens)["output"]
    assert (len(thoughts), call["name"], json.loads(call["arguments"])) == (bool(family.thought), "weather", OSLO)
    events = answer(model, MESSAGES, {"tools": TOOLS[MESSAGES], "stream": True}, tokens)
    deltas = [event["delta"] for event in events if "delta" in event]
    assert "".join(each.get("thinking", "") for each in deltas) == "hm" * bool(family.thought)
    assert json.loads("".join(each.get("partial_json", "") for each in deltas)) == OSLO
    assert deltas[-1]["stop_reason"] == "tool_use"


@pytest.mark.parametrize(
    ("name", "text", "parts"),
    [
        ("granite", '<|tool_call|>[\n{"arguments": {}, "name": "clock"} , {"name": "clock"}\n]', ("", "", [TICK] * 2)),
        ("granite", '<tool_call>[{"name": "clock", "arguments": {}}]', ("", "", [TICK])),
        ("mixtral", 'So. [TOOL_CALLS][{"name": "clock", "arguments": {}, "id": "a"}] Ok', ("", "So. Ok", [TICK])),
        ("mixtral", '[TOOL_CALLS][{"name": "other"}]', ("", '[TOOL_CALLS][{"name": "other"}]', [])),
        ("ministral", "[TOOL_CALLS]clock[CALL_ID]abc123def[ARGS]{}[TOOL_CALLS]clock{}", ("", "", [TICK] * 2)),
        ("ministral", "[TOOL_CALLS]other[ARGS]{}", ("", "[TOOL_CALLS]other[ARGS]{}", [])),
        ("xml", "So.\n<function=clock>\n</function>\n</tool_call>\n" + xml_call(*TICK), ("", "So.", [TICK] * 2)),
        ("xml", xml_call("other", {"a": 1}), ("", xml_call("other", {"a": 1}), [])),
        ("xml", xml_call("note", {"count": "many"}), ("", "", [("note", {"count": "many"})])),
        ("xml", xml_call("note", {"owner": "7", "new": 7}), ("", "", [("note", {"owner": "7", "new": 7})])),
        ("xml", "<function=note><parameter=count>1</parameter></function>", ("", "", [("note", {"count": 1})])),
        ("xml", "<function=note>\n<parameter=text>\na\n</function>\n</tool_call>", ("", "", [("note", {"text": "a"})])),
        ("xml", "<function=note>\n<parameter=tags>\n[1, ", ("", "", [("note", '{"tags": [1, ')])),
        ("gemma", f"So.\n{gemma_call(*TICK)}{gemma_call(*TICK)}", ("", "So.", [TICK] * 2)),
        ("gemma", gemma_call("other", {"a": 1}), ("", gemma_call("other", {"a": 1}), [])),
        ("gemma", "<|tool_call>call:note{ a b: 1:2, c: [None,],}", ("", "", [("note", {"a b": "1:2", "c": [None]})])),
        (
            "gemma",
            '<|tool_call>call:note{<|"|>a<|"|>:{"b": "\\"}"}<tool_call|>',
            ("", "", [("note", {"a": {"b": '"}'}})]),
        ),
        ("gemma", "<|tool_call>call:note{tags:[1,2", ("", "", [("note", '{"tags": [1, 2')])),
        ("harmony", f"<|channel|>commentary<|message|>So.{NEXT}{harmony_call(*TICK)}", ("", "So.", [TICK])),
        ("harmony", " to=functions.clock<|channel|>commentary json<|message|>{}", ("", "", [TICK])),
        ("harmony", "<|channel|>analysis to=functions.clock<|constrain|>json<|message|>{}", ("", "", [TICK])),
        ("harmony", f"<|channel|>analysis to=python code<|message|>1{NEXT}{FINAL}a{NEXT}{FINAL}b", ("1", "a\nb", [])),
        ("harmony", harmony_call("other", {}), ("", "{}", [])),
        ("harmony", "<|channel|>analysis<|message|>a <<|end|><|start|>assi", ("a <", "", [])),
        ("harmony", "No header. " * 200, ("", "No header. " * 200, [])),
        ("harmony", "None", ("", "None", [])),
    ],
)
def test_answers_are_read_as_models_write_them(load, name, text, parts):
    form = prepare(load(name), tools=[CLOCK, NOTE]).form
    assert read(form, text) == read(form, *text) == parts


async def test_xml_values_of_every_type_are_held_to_their_schemas(load):
    model, code = load("xml"), {"type": "string", "pattern": "^[0-9]+$"}
    job = await model.checked(prepare(model, tools=[NOTE], tool_choice="required"))
    good = NOTED | {"text": 'a\n"b" <'}
    changes = {}, {"count": 1.5}, {"done": 1}, {"tags": ["c"]}, {"tag": "c"}, {"more": []}, {"new": 1}
    assert [change for change in changes if matches(model, job, xml_call("note", good | change))] == [{}]
    assert read(job.form, xml_call("note", good))[2] == [("note", good)]
    parameters = {"properties": {"code": code, "again": {"$ref": "#/properties/code"}}, "required": ["again"]}
    job = await model.checked(prepare(model, tools=[tool_of(parameters, strict=True)]))
    calls = [xml_call("f", each) for each in ({"again": '"12"'}, {"again": '"a"'}, {"code": '"12"'})]
    assert [matches(model, job, call) for call in calls] == [True, False, False]
    assert read(job.form, calls[0])[2] == [("f", {"again": "12"})]
    with pytest.raises(RequestError, match="cannot be held to anyOf at #"):
        prepare(model, tools=[tool_of({"anyOf": [CITY]}, strict=True)])


@either_way
async def test_gemmas_values_are_held_to_their_schemas_in_its_own_syntax_where_they_are_plain(load, special):
    model, inner = load("gemma", special), {"type": "object", "properties": {"z": {"enum": ["1", "b"]}}}
    listed = {"b": {"type": "array", "items": inner}, "ab": {"type": "object"}, "a": {"type": "string"}}
    job = await model.checked(prepare(model, tools=[tool_of({"properties": listed, "required": ["ab"]}, strict=True)]))
    good = {"a": 'x\n"y" }<', "ab": {"k": [1.5, {"l": "m"}, None]}, "b": [{"z": "1"}, {}]}
    for arguments in good, {"ab": {}}:
        assert matches(model, job, call := gemma_call("f", arguments))
        assert read(job.form, call)[2] == [("f", arguments)]
    for arguments in {"a": "x"}, *(good | change for change in ({"a": 1}, {"ab": []}, {"b": [{"z": "c"}]}, {"c": 1})):
        assert not matches(model, job, gemma_call("f", arguments))


@either_way
async def test_gemmas_own_syntax_serves_references_and_values_that_may_be_null(load, special):
    place = {"type": "object", "properties": {"city": {"type": ["string", "null"]}, "in": {"$ref": "#/$defs/place"}}}
    listed = {
        "from": {"$ref": "#/$defs/place"},
        "to": {"anyOf": [{"$ref": "#/$defs/place"}, {"type": "null"}], "default": None},
        "unit": {"type": ["string", "null"], "enum": ["km"]},
    }
    tool = tool_of({"properties": listed, "$defs": {"place": place}}, strict=True)
    job = await (model := load("gemma", special)).checked(prepare(model, tools=[tool]))
    for arguments in {"from": {"city": "Oslo", "in": {}}, "to": None}, {"to": {"city": None}, "unit": "km"}:
        assert matches(model, job, call := gemma_call("f", arguments))
        assert read(job.form, call)[2] == [("f", arguments)]
    for arguments in {"from": None}, {"to": {"city": 1}}, {"unit": None}, {"unit": "m"}:
        assert not matches(model, job, gemma_call("f", arguments))


@pytest.mark.parametrize("name", ["gemma", "xml"])
def test_a_grammar_that_repeats_a_schema_is_refused_as_soon_as_it_is_too_large(load, monkeypatch, name):
    listed = {f"p{at}": {"$ref": "#/$defs/a"} for at in range(200)}
    tool = tool_of({"properties": listed, "$defs": {"a": {"type": "integer"}}}, strict=True)
    monkeypatch.delattr(LarkWriter, "finish")
    with pytest.raises(RequestError, match="over the limit of 1 MiB"):
        prepare(load(name), tools=[tool])


def test_references_that_double_a_schema_are_written_out_only_so_far():
    levels = {str(at): {"properties": {key: {"$ref": f"#/$defs/{at + 1}"} for key in "ab"}} for at in range(40)}
    (tool,) = with_plain_parameters([tool_of(levels["0"] | {"$defs": levels})])
    assert 100_000 < len(json.dumps(tool)) < 400_000


@pytest.mark.parametrize(
    ("parameters", "text"),
    [
        ({"properties": {"a": {"$ref": "#/$defs/a"}}, "$defs": {"a": {"pattern": "^[0-9]+$"}}}, '{a:"12"}'),
        ({"anyOf": [{"properties": {"a": {"const": "12"}}}]}, '{"a": "12"}'),
    ],
)
async def test_gemma_writes_json_where_a_schema_has_other_rules(load, parameters, text):
    job = await (model := load("gemma")).checked(prepare(model, tools=[tool_of(parameters, strict=True)]))
    call = f"<|tool_call>call:f{text}<tool_call|>"
    assert (matches(model, job, call), matches(model, job, call.replace("12", "x"))) == (True, False)
    assert read(job.form, *call)[2] == [("f", {"a": "12"})]


def test_gemma_stops_where_a_result_is_due_and_takes_only_so_many_messages(load):
    model = load("gemma")
    assert prepare(model).requests[0].stop_token_ids == {EOS, *model.tokenizer.encode("<|tool_response>")}
    with pytest.raises(RequestError, match="cannot take 0 calls in 3000 messages"):
        prepare(model, messages=[USER] * 3000)


def test_a_harmony_answer_under_a_schema_may_quote_the_markers(load):
    text = '{"a": "<|end|><|channel|>"}'
    assert read(prepare(load("harmony"), response_format={"type": "json_object"}).form, FINAL + text) == ("", text, [])


def test_a_harmony_message_is_continued_on_its_own_channel(load):
    model, held = load("harmony"), {"continue_final_message": True, "guided_choice": ["b"]}
    for begun, text, parts in (
        ({"content": "a"}, "b", ("", "b", [])),
        ({"reasoning": "a"}, f"c{NEXT}{FINAL}b", ("c", "b", [])),
    ):
        job = prepare(model, messages=[USER, {"role": "assistant"} | begun], **held)
        assert (matches(model, job, text), read(job.form, text)) == (True, parts)


def test_more_past_calls_than_harmonys_template_can_take_are_refused_before_it_runs(load):
    past = {"role": "assistant", "tool_calls": [{"function": {"name": "clock", "arguments": ""}}] * 3000}
    with pytest.raises(RequestError, match="cannot take 3000 calls in 2 messages"):
        prepare(load("harmony"), messages=[USER, past])


def test_a_chat_stops_at_the_token_that_ends_its_templates_answers(load, tmp_path):
    model = load("harmony")
    assert prepare(model).requests[0].stop_token_ids == {EOS, *model.tokenizer.encode("<|call|>")}
    template = "{% for m in messages %}{{ m.content }}<end_of_turn>\n{% endfor %}"
    model = served(tmp_path, template, [AddedToken("<end_of_turn>", special=True)])
    (request,) = prepare(model, guided_choice=["a"]).requests
    assert request.stop_token_ids == set(request.grammar.end_tokens) == {EOS, *model.tokenizer.encode("<end_of_turn>")}
    assert not prepare(model, ignore_eos=True).requests[0].stop_token_ids
