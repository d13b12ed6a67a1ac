"""What each way to quantise costs on real text, and the memory that it leaves the weights and a token's KV."""

import json
import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer
from torch import Tensor

from baton.core import Sampling, Slice
from baton.engine import Engine
from baton.launch.specs import find_folder
from baton.models import weight_files
from benchmarks.process import resident_bytes

_MODEL, _TEXT = "HuggingFaceTB/SmolLM2-360M-Instruct", "fastchat/mt_bench_question.jsonl"
_PASSAGES, _TOKENS, _BLOCK_SIZE = 8, 512, 16
_OPTIONS: dict[str, dict[str, Any]] = {
    "bfloat16": {},
    "--quantization int8": {"quantization": "int8"},
    "--quantization int4": {"quantization": "int4"},
    "--kv-cache-dtype int8": {"kv_dtype": "int8"},
    "--kv-cache-dtype fp8": {"kv_dtype": "fp8"},
}


def run(checkpoints: Sequence[str]) -> None:
    """`checkpoints` are quantised releases of the same model."""
    if not (path := Path(os.environ.get("TRACE_DATA", ""), _TEXT)).is_file():
        print(f"Skipped: TRACE_DATA names no folder with {_TEXT}")
        return
    folder = find_folder(_MODEL)
    text = "\n\n".join(turn for line in path.read_text().splitlines() for turn in json.loads(line)["turns"])
    tokens = Tokenizer.from_file(str(folder / "tokenizer.json")).encode(text).ids
    step = len(tokens) // _PASSAGES
    passages = [tokens[first : first + _TOKENS] for first in range(0, _PASSAGES * step, step)]
    exact = _logprobs(_engine(folder, "float32"), passages)
    following = torch.tensor([each[1:] for each in passages]).view(-1, 1)

    def perplexity(logprobs: Tensor) -> float:
        return math.exp(-float(logprobs.gather(1, following).mean()))

    print(f"{_MODEL} in float32 has a perplexity of {perplexity(exact):.3f} over {len(following)} tokens")
    cases = [(name, folder, options) for name, options in _OPTIONS.items()]
    for name, source, options in [*cases, *((each, find_folder(each), {}) for each in checkpoints)]:
        before = resident_bytes()
        engine = _engine(source, "bfloat16", **options)
        held, stored = resident_bytes() - before, sum(each.stat().st_size for each in weight_files(source))
        found = _logprobs(engine, passages)
        print(
            f"{name}: perplexity {perplexity(found):.3f}, "
            f"same top token {float((found.argmax(1) == exact.argmax(1)).float().mean()):.1%}, "
            f"KL divergence {float((exact.exp() * (exact - found)).sum(1).mean()):.5f}, "
            f"{held / 2**20:.0f} MiB resident ({held / stored:.2f} times the files), "
            f"{engine.cache.shape.token_bytes} bytes of KV a token"
        )
        del engine, found


def _engine(folder: Path, dtype: str, **options: Any) -> Engine:
    sizes: dict[str, Any] = {"block_size": _BLOCK_SIZE, "num_blocks": _TOKENS // _BLOCK_SIZE, "max_model_len": _TOKENS}
    threads = torch.get_num_threads()
    return Engine(
        folder, dtype=dtype, device="cpu", kernel="auto", threads=threads, with_guides=False, **sizes | options
    )


def _logprobs(engine: Engine, passages: list[list[int]]) -> Tensor:
    blocks, scored = list(range(_TOKENS // _BLOCK_SIZE)), range(1, _TOKENS)
    slices = (Slice(each, 0, _TOKENS, blocks, _TOKENS, Sampling(), (), scored=scored) for each in passages)
    return torch.cat([engine.logits([each]).log_softmax(1) for each in slices])
