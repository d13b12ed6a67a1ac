"""Fits a chat's past turns and its tools to what one template takes, so that every reply is valid history."""

import copy
import hashlib
import json
import re

from baton.api.bodies import Json
from baton.api.text import _turns
from baton.api.text._formats import CHANNEL, GEMMA, HARMONY, MISTRAL_CALLS, MISTRAL_THOUGHT, PHI, QWEN_XML
from baton.api.text._gemma_schema import with_plain_parameters
from baton.api.text._traits import Traits


def fitted_turns(turns: list[Json], tools: list[Json], traits: Traits) -> list[Json]:
    call_format = traits.call_format
    if traits.thought_format is MISTRAL_THOUGHT:
        turns = list(map(_with_mistral_thought, turns))
    if not traits.shows_every_system:
        turns = _turns.with_one_system_message(turns)
    if not traits.takes_empty_answers:
        turns = _turns.with_no_empty_answer(turns)
    if not traits.writes_calls:
        turns = _turns.with_calls_as_text(turns, call_format)
    elif not traits.takes_parallel_calls:
        turns = _turns.with_single_calls(turns)
    if call_format.opener == MISTRAL_CALLS:
        turns = list(map(_with_short_ids, turns))
    elif call_format is QWEN_XML:
        turns = list(map(_with_object_arguments, turns))
    elif call_format is GEMMA:
        turns = _for_gemma(turns)
    elif call_format is HARMONY:
        turns = list(map(_for_harmony, turns))
    elif call_format is PHI:
        turns = _for_phi(turns, tools)
    elif not traits.lists_tools:
        turns = _turns.with_results_as_text(turns)
        turns = _turns.with_tools_as_text(turns, tools) if tools else turns
    elif not (traits.writes_calls or traits.shows_results):
        turns = _turns.with_results_as_text(turns)
    if not traits.shows_system:
        turns = _turns.with_system_as_users_text(turns, 0)
    elif traits.drops_system_after_results and turns and turns[-1]["role"] != "user":
        turns = _turns.with_system_as_users_text(turns, -1)  # Where such a template had it before the call.
    return turns if traits.takes_repeated_roles else _turns.with_alternating_roles(turns)


def fitted_tools(tools: list[Json], traits: Traits) -> list[Json] | None:
    """The template's variable `tools`."""
    if not (tools and traits.lists_tools):
        return None
    if not traits.takes_bare_tools:
        filling = {"description": "", "parameters": {"type": "object", "properties": {}}}
        tools = [tool | {"function": filling | tool["function"]} for tool in tools]
    if traits.call_format is GEMMA:
        return with_plain_parameters(tools)
    return list(map(_with_text_defaults, tools)) if traits.call_format is HARMONY else tools


def _with_mistral_thought(turn: Json) -> Json:
    if turn["role"] != "assistant" or "reasoning" not in turn:
        return turn
    return turn | {"content": f"{MISTRAL_THOUGHT.opener}{turn['reasoning']}{MISTRAL_THOUGHT.closer}{turn['content']}"}


def _with_short_ids(turn: Json) -> Json:
    """Mistral's ids are nine letters or digits. A hash gives the same one in every request, for the prefix cache."""

    def short(given: str) -> str:
        return given if re.fullmatch("[a-zA-Z0-9]{9}", given) else hashlib.sha256(given.encode()).hexdigest()[:9]

    if "tool_calls" in turn:
        return turn | {"tool_calls": [call | {"id": short(call["id"])} for call in turn["tool_calls"]]}
    return turn | {"tool_call_id": short(turn.get("tool_call_id", ""))} if turn["role"] == "tool" else turn


def _with_object_arguments(turn: Json) -> Json:
    """XML has no way to write arguments that were cut short."""
    for call in turn.get("tool_calls", ()):
        if isinstance(arguments := call["function"]["arguments"], str):
            call["function"]["arguments"] = {"INVALID_JSON": arguments}
    return turn


def _for_gemma(turns: list[Json]) -> list[Json]:
    """Its template puts a turn's text after the results of its calls, and ends the model's turn only if there is one.

    So a text that the model is to go on from becomes part of the thought, and a user never follows a turn with none.
    """
    fitted, next_role, user_follows = [], "", False
    for turn in reversed(turns):
        changes = {}
        if "tool_calls" in turn and not user_follows:
            thought = "\n".join(filter(None, (turn.get(key, "").strip() for key in ("reasoning", "content"))))
            changes = {"content": "", "reasoning": thought, "reasoning_content": thought}
        elif "tool_calls" in turn and next_role == "user":
            changes = {"content": turn["content"] or " "}
        fitted.append(turn | changes)
        next_role = next_role if turn["role"] == "tool" else turn["role"]
        user_follows |= next_role == "user"
    return fitted[::-1]


def _for_harmony(turn: Json) -> Json:
    """Its template refuses a text with a channel's marker, and takes only one text before a call."""
    if turn["role"] != "assistant":
        return turn
    thought, content = (turn.get(key, "").replace(CHANNEL, "<channel>") for key in ("reasoning", "content"))
    if thought and content and "tool_calls" in turn:
        thought, content = f"{thought}\n{content}", ""
    return turn | {"content": content} | ({"thinking": thought} if thought else {})


def _with_text_defaults(tool: Json) -> Json:
    """Harmony's template fails on a choice whose default is no string."""
    tool = copy.deepcopy(tool)
    listed = tool["function"].get("parameters", {}).get("properties")
    for each in listed.values() if isinstance(listed, dict) else ():
        is_choice = isinstance(each, dict) and (each.get("enum") or each.get("oneOf"))
        if is_choice and not isinstance(each.get("default", ""), str):
            each["default"] = json.dumps(each["default"])
    return tool


def _for_phi(turns: list[Json], tools: list[Json]) -> list[Json]:
    """Its template reads the tools from the system message, and makes a token of each role's name."""
    turns = [turn | {"role": "tool_response"} if turn["role"] == "tool" else turn for turn in turns]
    if not tools:
        return turns
    system, *rest = _turns.with_leading_system(turns)
    return [system | {"tools": _turns.dumps([tool["function"] for tool in tools])}, *rest]
