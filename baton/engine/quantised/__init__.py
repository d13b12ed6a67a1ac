"""Quantised matrices: each format is decoded to `Codes`, which a back end packs as suits its kernels."""

from baton.engine.quantised._codes import Coded, Codes, Quantised
from baton.engine.quantised._formats import from_safetensors
from baton.engine.quantised._gguf import from_gguf, gguf_floats
from baton.engine.quantised._matrix import quantised_matrix
from baton.engine.quantised._rounding import rounded

__all__ = ["Coded", "Codes", "Quantised", "from_gguf", "from_safetensors", "gguf_floats", "quantised_matrix", "rounded"]
