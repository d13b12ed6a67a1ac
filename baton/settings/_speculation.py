"""The keys of --speculative-config."""

import contextlib
import json
from typing import Literal

from pydantic import (
    Field,
    ValidationError,
    ValidatorFunctionWrapHandler,
)
from pydantic_core import PydanticCustomError

from baton.settings._values import (
    Strict,
    Tokens,
)


class Speculation(Strict):
    """The keys of --speculative-config, which are vLLM's."""

    method: Literal["ngram", "draft_model"] = "draft_model"
    num_speculative_tokens: int = Field(ge=1, le=32)
    model: str | None = Field(None, min_length=1)
    revision: str | None = None
    draft_tensor_parallel_size: int | None = Field(None, ge=1, le=1)
    max_model_len: Tokens | None = None
    prompt_lookup_min: int | None = Field(None, ge=1, le=64)
    prompt_lookup_max: int | None = Field(None, ge=1, le=64)

    @property
    def lookup_range(self) -> tuple[int, int]:
        """The shortest match that counts, and the longest that is told from a longer one."""
        least = self.prompt_lookup_min or min(2, self.prompt_lookup_max or 2)
        return least, self.prompt_lookup_max or max(least, 8)

    def contradiction(self) -> str:
        is_ngram = self.method == "ngram"
        for key in ("model", "revision") if is_ngram else ("prompt_lookup_min", "prompt_lookup_max"):
            if getattr(self, key):
                return f"The method {self.method} takes no {key}"
        if not (is_ngram or self.model):
            return "Give it a model, or the method ngram"
        least, most = self.lookup_range
        return f"Its prompt_lookup_min ({least}) exceeds its prompt_lookup_max ({most})" if least > most else ""


def read_speculation(value: object, validate: ValidatorFunctionWrapHandler) -> object:
    """Take a mapping or its JSON. An error is of the whole setting, and names the key."""
    with contextlib.suppress(ValueError, RecursionError):
        value = json.loads(value) if isinstance(value, str) else value
    if isinstance(value, dict):
        value = {str(key).replace("-", "_"): each for key, each in value.items()}
    try:
        speculation = validate(value)
        if not (problem := speculation and speculation.contradiction()):
            return speculation
    except ValidationError as error:
        # A method that Baton lacks explains the keys that it lacks, and a misspelt key explains a missing one.
        first = min(error.errors(), key=lambda each: (each["loc"] != ("method",), each["type"] == "missing"))
        if not first["loc"]:
            problem = 'Write a JSON object, such as {"method": "ngram", "num_speculative_tokens": 4}'
        elif first["type"] == "extra_forbidden":
            problem = f"Baton has no key {first['loc'][0]!r:.50}. It has: {', '.join(Speculation.model_fields)}"
        elif first["type"] == "missing":
            problem = f"Give it {first['loc'][0]}"
        else:
            problem = f"Its {first['loc'][0]} is {first['input']!r:.50}. {first['msg']}"
    raise PydanticCustomError("mapping", "{problem}", {"problem": problem})
