"""The request bodies of OpenAI's API. A field that could change the answer is honoured or refused, never ignored."""

from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec import Meta, Struct

from baton.core._errors import RequestError

MAX_BODY_BYTES = 32 << 20
MAX_JSON_DEPTH = 128
MAX_CHOICES = 128
MAX_STOPS = 64

_VALUES_PER_TOKEN = 4
_SPARE_VALUES = 65536

_Choices = Annotated[int, Meta(ge=1, le=MAX_CHOICES)]
_Penalty = Annotated[float, Meta(ge=-2, le=2)]
_Stop = Annotated[str, Meta(min_length=1)]
_TokenCount = Annotated[int, Meta(ge=1)]

# These say nothing about the answer.
_IGNORED = {
    *("user", "metadata", "store", "service_tier", "safety_identifier", "prompt_cache_key", "prompt_cache_retention"),
    *("parallel_tool_calls", "request_id"),
}

# Fields that are not built, with the values that ask for nothing.
_NEUTRAL: dict[str, tuple[object, ...]] = {
    "echo": (False,),
    "logprobs": (False,),
    "top_logprobs": (0,),
    "logit_bias": ({},),
    "min_p": (0, 0.0),
    "min_tokens": (0,),
    "suffix": ("",),
    "tools": ([],),
    "tool_choice": ("none", "auto"),
    "response_format": ({"type": "text"},),
    "modalities": (["text"],),
    "chat_template_kwargs": ({},),
    "skip_special_tokens": (True,),
}


class StreamOptions(Struct):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class Body(Struct, kw_only=True):
    """The fields that completions and chats share."""

    model: str | None = None
    max_tokens: _TokenCount | None = None
    max_completion_tokens: _TokenCount | None = None
    n: _Choices = 1
    best_of: _Choices | None = None
    temperature: Annotated[float, Meta(ge=0)] = 1.0
    top_p: Annotated[float, Meta(ge=0, le=1)] = 1.0
    top_k: Annotated[int, Meta(ge=-1)] = 0
    seed: int | None = None
    presence_penalty: _Penalty = 0.0
    frequency_penalty: _Penalty = 0.0
    repetition_penalty: Annotated[float, Meta(gt=0)] = 1.0
    stop: str | Annotated[list[_Stop], Meta(max_length=MAX_STOPS)] = ""
    stop_token_ids: list[int] = []
    ignore_eos: bool = False
    stream: bool = False
    stream_options: StreamOptions | None = None
    return_token_ids: bool = False
    cache_salt: Annotated[str, Meta(max_length=1024)] = ""
    data_parallel_rank: int | None = None


class CompletionBody(Body, kw_only=True):
    prompt: str | list[int | str | list[int]]


class TextPart(Struct):
    type: Literal["text"]
    text: str


class Message(Struct):
    role: Literal["system", "developer", "user", "assistant"]
    content: str | list[TextPart] | None = None
    name: str | None = None
    tool_calls: Annotated[list[Any], Meta(max_length=0)] | None = None


class ChatBody(Body, kw_only=True):
    messages: Annotated[list[Message], Meta(min_length=1)]


BodyT = TypeVar("BodyT", bound=Body)


def parse(raw: bytes, kind: type[BodyT], max_model_len: int) -> BodyT:
    _check_size(raw, max_values=_VALUES_PER_TOKEN * max_model_len + _SPARE_VALUES)
    fields = {name: value for name, value in _decode(raw).items() if value is not None and name not in _IGNORED}
    for name, value in fields.items():
        # Types are compared because 0 == False, and `logprobs: 0` does ask for something.
        neutral = any(type(value) is type(each) and value == each for each in _NEUTRAL.get(name, ()))
        if name not in kind.__struct_fields__ and not neutral:
            raise RequestError(f"The field {name[:100]!r} is not supported.", param=name[:100])
    try:
        return msgspec.convert(fields, kind)
    except msgspec.ValidationError as error:
        cause, _, path = str(error).rpartition(" - at `$.")
        if not cause:  # A required field is missing, and the message names it.
            raise RequestError(f"{error}.", param=path.split("`")[-2]) from error
        param = path.rstrip("`")
        raise RequestError(f"The field {param!r} is invalid: {cause[:200]}.", param=param) from error


def _check_size(raw: bytes, max_values: int) -> None:
    """Count values without making them: decoding millions would hold the GIL for seconds, and stall every stream."""
    if len(raw) <= max_values:
        return
    # With the escapes gone, every other piece between quotes lies outside the strings.
    pieces = raw.replace(b"\\\\", b"").replace(b'\\"', b"").split(b'"', 4 * max_values)
    structure = b"".join(pieces[::2])
    if len(pieces) > 4 * max_values or sum(map(structure.count, (b",", b"[", b"{"))) > max_values:
        message = f"The body holds over {max_values} JSON values, far more than this model's context length could use."
        raise RequestError(message, code="context_length_exceeded")


def _decode(raw: bytes) -> dict[str, Any]:
    too_deep = RequestError(f"The JSON is nested over {MAX_JSON_DEPTH} deep.")
    try:
        body = msgspec.json.decode(raw, type=dict[str, Any])
    except RecursionError as error:
        raise too_deep from error
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise RequestError(f"The body is not a valid JSON object: {error}.") from error
    if raw.count(b"[") + raw.count(b"{") > MAX_JSON_DEPTH:
        level: list[Any] = [body]
        for _ in range(MAX_JSON_DEPTH):
            groups = (each.values() if isinstance(each, dict) else each for each in level)
            level = [value for group in groups for value in group if isinstance(value, dict | list)]
        if level:
            raise too_deep
    return body
