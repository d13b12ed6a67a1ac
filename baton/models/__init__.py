"""What a checkpoint holds. The planner reads this, so it imports no torch."""

from baton.models._adapter_store import AdapterStore, adapter_pieces
from baton.models._decoder import (
    GELU_TANH,
    SILU,
    Activation,
    AttentionSpec,
    LayerSpec,
    MlpSpec,
    RecurrenceSpec,
    Routing,
)
from baton.models._from_gguf import blaming_gguf, gguf_configs
from baton.models._header import StoredTensor
from baton.models._lora import ADAPTER_FILES, LoraPair, adapter_values, by_module, padded_rank
from baton.models._rope import LinearScaling, Llama3Scaling, LongScaling, RopeSpec, YarnScaling
from baton.models._spec import ModelSpec
from baton.models._stored import as_stored, check_index, stored_tensors, unused_tensors
from baton.models._tensors import EMBEDDING, HEAD, LayerWeights, Piece, Projection, Weight, layer_weights, model_weights
from baton.models._weight_files import weight_files

__all__ = [
    "ADAPTER_FILES",
    "EMBEDDING",
    "GELU_TANH",
    "HEAD",
    "SILU",
    "Activation",
    "AdapterStore",
    "AttentionSpec",
    "LayerSpec",
    "LayerWeights",
    "LinearScaling",
    "Llama3Scaling",
    "LongScaling",
    "LoraPair",
    "MlpSpec",
    "ModelSpec",
    "Piece",
    "Projection",
    "RecurrenceSpec",
    "RopeSpec",
    "Routing",
    "StoredTensor",
    "Weight",
    "YarnScaling",
    "adapter_pieces",
    "adapter_values",
    "as_stored",
    "blaming_gguf",
    "by_module",
    "check_index",
    "gguf_configs",
    "layer_weights",
    "model_weights",
    "padded_rank",
    "stored_tensors",
    "unused_tensors",
    "weight_files",
]
