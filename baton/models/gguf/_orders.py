"""llama.cpp stores some rows and columns in another order than transformers, to suit its kernels."""

from functools import cache

from baton.models._header import StoredTensor
from baton.models.gguf._file import Gguf

_INTERLEAVING = ("llama", "mistral3", "granite", "granitemoe", "smollm3")
_MOST_ROWS = 1 << 20


def in_usual_order(model: Gguf, key: str, tensor: StoredTensor) -> StoredTensor:
    """`key` is the tensor's within its block."""
    module, (rows, *others) = key.partition(".")[0], tensor.shape
    if module in ("attn_q", "attn_k") and model.architecture in _INTERLEAVING:
        # The values that RoPE pairs are neighbours, where transformers has them in the two halves of a head.
        heads = (module == "attn_k" and model.own("attention.head_count_kv")) or model.own("attention.head_count")
        return tensor._replace(row_order=_transposed(rows, 0, max(1, rows // heads // 2), 2, 1))
    if module == "ffn_gate_inp_shexp" and not others:
        return tensor._replace(shape=(1, rows))
    if module == "ssm_conv1d":
        tensor = tensor._replace(shape=(rows, 1, *others))
    if model.architecture not in ("qwen35", "qwen35moe"):
        return tensor
    # The first value head of every key head comes first, then every second one, and so on.
    keys, heads, width = (model.own(f"ssm.{name}") for name in ("group_count", "time_step_rank", "inner_size"))
    tiles = heads // keys, keys
    if module in ("attn_qkv", "attn_gate", "ssm_conv1d"):
        return tensor._replace(row_order=_transposed(rows, max(0, rows - width), *tiles, width // heads))
    if module in ("ssm_alpha", "ssm_beta", "ssm_a", "ssm_dt"):
        return tensor._replace(row_order=_transposed(rows, 0, *tiles, 1))
    if module == "ssm_out":
        if tensor.scheme and width // heads % tensor.scheme.form.group:
            raise ValueError(f"a value head ends within a block of {tensor.key}")
        return tensor._replace(column_order=_transposed(tensor.shape[-1], 0, *tiles, width // heads))
    return tensor


def betas_and_alphas(model: Gguf, tensor: StoredTensor) -> list[StoredTensor]:
    """Qwen3-Next has both in one tensor, a key head at a time."""
    (rows, *others), keys = tensor.shape, model.own("ssm.group_count")
    order = _transposed(rows, 0, keys, 2, max(1, rows // keys // 2))
    half = tensor._replace(shape=(rows // 2, *others), size=tensor.size // 2)
    return [half._replace(row_order=order[: rows // 2]), half._replace(row_order=order[rows // 2 :])]


@cache
def _transposed(total: int, first: int, rows: int, columns: int, unit: int) -> tuple[int, ...]:
    """From `first` on lie tables of `rows` by `columns`, with `unit` places in a cell. Read each by its columns."""
    if total > _MOST_ROWS or (total - first) % (rows * columns * unit):
        raise ValueError(f"a tensor's side of {total} is not made of whole heads")
    cells = [(row * columns + column) * unit for column in range(columns) for row in range(rows)]
    tables = range(first, total, rows * columns * unit)
    return (*range(first), *(table + cell + place for table in tables for cell in cells for place in range(unit)))
