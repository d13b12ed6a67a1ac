"""The kinds of value that a setting takes, and how each is read."""

import contextlib
import json
import re
from collections.abc import Container
from decimal import Decimal
from typing import Annotated, Literal, TypeVar

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainSerializer,
    ValidationError,
    ValidatorFunctionWrapHandler,
    WrapValidator,
)
from pydantic_core import PydanticCustomError

from baton.core import MOST_RANKS

DispatchMethod = Literal["total_tokens", "total_requests", "round_robin", "cache_aware"]
KvTransport = Literal["grpc", "nixl"]
LocalPrefill = Literal["auto", "never"]
PolicyName = Literal["decode-first", "prefill-first"]
# But for the first two, these are vLLM's names for what a checkpoint holds already.
Quantization = Literal[
    "int8", "int4", "awq", "awq_marlin", "gptq", "gptq_marlin", "fp8", "compressed-tensors", "mxfp4", "gguf"
]
SchedulingPolicy = Literal["fcfs", "priority"]

Positive = Annotated[int, Field(ge=1, lt=2**31)]
Port = Annotated[int, Field(ge=1, le=65535)]
Count = Annotated[int, Field(ge=0, le=1024)]
Ranks = Annotated[int, Field(ge=1, le=MOST_RANKS)]
Secret = Annotated[str, Field(pattern=r"^[!-~]+$", max_length=1024)]  # It must fit in a header.
# A name, an IPv4 address or an IPv6 address.
Address = Annotated[
    str, Field(pattern=r"^([A-Za-z0-9][A-Za-z0-9_.-]*|([0-9A-Fa-f]*:){2}[0-9A-Fa-f:.]*)$", max_length=253)
]


def _count_or_auto(value: object, validate: ValidatorFunctionWrapHandler) -> object:
    """One error, in place of one for each side of the union."""
    try:
        return validate(value.lower() if isinstance(value, str) else value)
    except ValidationError:
        raise PydanticCustomError("count", "Input should be a valid integer from 0 to 1024, or auto") from None


CountOrAuto = Annotated[Count | Literal["auto"], WrapValidator(_count_or_auto)]


def _without_suffix(value: object) -> object:
    """As in vLLM, 8k is 8,000 and 8K is 8,192, and only the first kind may have a fraction."""
    found = re.fullmatch(r"([0-9]{1,10}(?:\.[0-9]{1,6}(?=[km]))?)([kmKM])", value) if isinstance(value, str) else None
    return int(Decimal(found[1]) * {"k": 1000, "m": 1000**2, "K": 1024, "M": 1024**2}[found[2]]) if found else value


Tokens = Annotated[Positive, BeforeValidator(_without_suffix)]


def _as_list(value: object) -> object:
    """Any text is one value, commas and all, unless it is a JSON list of strings."""
    if isinstance(value, list | tuple):
        return [each for item in value for each in _split(item)]
    return _split(value)


def _split(value: object) -> list[object]:
    with contextlib.suppress(ValueError, RecursionError):
        found = json.loads(value) if isinstance(value, str) else None
        if isinstance(found, list) and all(isinstance(each, str) for each in found):
            return found
    return [value]


def _as_browsers_write_it(origin: str) -> str:
    return re.sub(r"^(http://.*):80$|^(https://.*):443$", r"\1\2", origin.lower().removesuffix("/"))


_T = TypeVar("_T")
# One value is written out alone, as it was before these settings took several.
Several = Annotated[
    tuple[_T, ...], BeforeValidator(_as_list), PlainSerializer(lambda each: each[0] if len(each) == 1 else list(each))
]
Origin = Annotated[
    str,
    Field(pattern=r"^(\*|[A-Za-z][A-Za-z0-9+.-]*://([A-Za-z0-9_.-]+|\[[0-9A-Fa-f:]+\])(:[0-9]{1,5})?/?)$"),
    AfterValidator(_as_browsers_write_it),
]

REPEATABLE = ("api_key", "served_model_name", "allowed_origins", "lora_modules")
MOST_ADAPTERS = 1024  # With the limits on a name and a path, etcd takes them in one record.
GPU_BUDGET = 8192
GRAPH_TOKENS = 512
SECRETS = ("api_key", "cluster_token")


class Strict(BaseModel):
    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True, protected_namespaces=()
    )


def read_bounds(text: str) -> tuple[int, int]:
    found = re.fullmatch(r"([0-9]{1,4}):([0-9]{1,4})", text)
    least, most = map(int, found.groups()) if found else (0, 0)
    if not (1 <= least <= 1024 and 1 <= most <= 1024):
        raise PydanticCustomError("bounds", "Write MIN:MAX, as in 2:8, with each from 1 to 1024 nodes")
    if least > most:
        raise PydanticCustomError("bounds", "Its MIN exceeds its MAX")
    return least, most


def read_targets(text: str) -> dict[str, float]:
    """In seconds."""
    targets: dict[str, float] = {}
    for item in text.lower().split(",", 2):
        found = re.fullmatch(r" *(ttft|tpot): *([0-9]{1,8}(?:\.[0-9]{1,6})?) *", item)
        if not found or not float(found[2]):
            raise PydanticCustomError("targets", "Write ttft:MS,tpot:MS, or one of them, with milliseconds above 0")
        if found[1] in targets:
            raise PydanticCustomError("targets", "It gives {name} twice", {"name": found[1]})
        targets[found[1]] = float(found[2]) / 1000
    return targets


Bounds = Annotated[str, AfterValidator(lambda text: read_bounds(text) and text)]
Targets = Annotated[str, AfterValidator(lambda text: read_targets(text) and text)]


def lora_problem(name: str, path: str, taken: Container[str]) -> str:
    """Say why an adapter cannot have this name or path, if it cannot."""
    if not (name and name.isprintable() and len(name.encode()) <= 200):
        return "A name must be printable, and 1 to 200 bytes long"
    if not (path and path.isprintable() and len(path.encode()) <= 1000):
        return "A path must be printable, and 1 to 1,000 bytes long"
    return f"The name {name} is taken" if name in taken else ""


def lora_module(text: str) -> str:
    """vLLM also takes {"name": ..., "path": ...}."""
    with contextlib.suppress(ValueError, RecursionError, TypeError, KeyError):
        found = json.loads(text)
        text = "=".join([found["name"], found["path"]]) if "=" not in found["name"] else ""
    name, _, path = text.partition("=")
    if problem := lora_problem(name, path, ()):
        raise PydanticCustomError("lora", "Write it as NAME=PATH. {problem}", {"problem": problem})
    return text
