"""The keys of a file's architecture, which are taken one by one. One that is left over may change the answers."""

from typing import Any

from baton.core import StartupError
from baton.models.gguf._file import Gguf

Json = dict[str, Any]

_REQUIRED = object()
# What a key may be if nothing reads it, besides zero, which is how writers say that a feature is off.
_NEUTRAL = {
    "attention.causal": True,
    "expert_gating_func": 1,  # Softmax.
    "expert_group_count": 1,
    "expert_group_used_count": 1,
    "expert_weights_scale": 1,
    "rope.scaling.attn_factor": 1,
    "rope.scaling.factor": 1,
    "rope.scaling.yarn_ext_factor": 1,
}
_HARMLESS = ("vocab_size", "rope.scaling.finetuned")


class Keys:
    def __init__(self, model: Gguf) -> None:
        self.model, self._prefix = model, f"{model.architecture}."
        own = (key for key in model.metadata if key.startswith(self._prefix))
        self._left = {key.removeprefix(self._prefix): model.metadata[key] for key in own}

    def take(self, key: str, default: Any = _REQUIRED) -> Any:
        if (value := self._left.pop(key, default)) is _REQUIRED:
            raise ValueError(f"it has no {self._prefix}{key}")
        return value

    def expect(self, key: str, value: object) -> None:
        if (found := self.take(key, value)) != value:
            raise self.unsupported(key, found)

    def has(self, tensor: str) -> bool:
        return tensor in self.model.entries

    def refuse_rest(self) -> None:
        for key, value in self._left.items():
            if value != _NEUTRAL.get(key, 0) and key not in _HARMLESS:
                raise self.unsupported(key, value)

    def unsupported(self, key: str, value: object) -> StartupError:
        return StartupError(
            f"{self.model.name} sets {self._prefix}{key} to {value!r:.60}, which is not supported and may change the "
            "answers. Use the model's safetensors release."
        )
