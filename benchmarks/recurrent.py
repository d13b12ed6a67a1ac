"""A random Qwen3.5 of half a billion parameters, in the engine and in transformers, on the same cores and weights."""

import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import TYPE_CHECKING, Any, NamedTuple

import psutil

from baton.core import Sampling, Slice

if TYPE_CHECKING:
    from baton.engine import Engine

_BLOCK, _PROMPT, _OUTPUT = 16, 512, 16
# The published models' heads, and their three recurrent layers in four.
_CONFIG = {
    "vocab_size": 151_936,
    "hidden_size": 1024,
    "intermediate_size": 3584,
    "num_hidden_layers": 16,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "linear_num_value_heads": 16,
    "tie_word_embeddings": True,
}

_Step = Callable[[list[int], int], int]  # Computes some tokens from a position on, and returns the greedy next one.


class _Run(NamedTuple):
    prefill: float  # Tokens a second.
    decode: float
    output: list[int]


def run(rounds: int) -> None:
    import torch
    import transformers

    from baton.engine import Engine

    threads = psutil.cpu_count(logical=False) or 1
    transformers.logging.disable_progress_bar()
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as folder:
        config = transformers.AutoConfig.for_model("qwen3_5_text", **_CONFIG)
        transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
        print(f"A prompt of {_PROMPT} tokens and {_OUTPUT} decodes, on {threads} cores, in tokens a second.")
        print("| Dtype | Prefill | In transformers | Ratio | Decode | In transformers | Ratio | Same greedy tokens |")
        print("|---|--:|--:|--:|--:|--:|--:|--:|")
        for dtype in "float32", "bfloat16":
            length = _PROMPT + _OUTPUT
            pool: dict[str, Any] = {"block_size": _BLOCK, "num_blocks": -(-length // _BLOCK), "max_model_len": length}
            engine = Engine(Path(folder), dtype=dtype, device="cpu", kernel="auto", threads=threads, **pool)
            steps = _in_engine(engine), _in_transformers(folder, dtype)
            # They take turns, and the first round only warms up.
            _, *turns = ([_generate(step) for step in steps] for _ in range(rounds + 1))
            cells = [dtype]
            for phase in range(2):
                ours, theirs = (median(each[side][:2][phase] for each in turns) for side in range(2))
                cells += [f"{ours:,.1f}", f"{theirs:,.1f}", f"{ours / theirs:.1f}"]
            same = sum(one == other for one, other in zip(*(each.output for each in turns[0]), strict=True))
            print(f"| {' | '.join(cells)} | {same} of {_OUTPUT + 1} |")
    _print_hand_off(engine)


def _generate(step: _Step) -> _Run:
    tokens, started_s = list(range(_PROMPT)), time.perf_counter()
    tokens.append(step(tokens, 0))
    prefilled_s = time.perf_counter()
    for _ in range(_OUTPUT):
        tokens.append(step(tokens, len(tokens) - 1))
    return _Run(_PROMPT / (prefilled_s - started_s), _OUTPUT / (time.perf_counter() - prefilled_s), tokens[_PROMPT:])


def _in_engine(engine: "Engine") -> _Step:
    blocks, greedy = list(range(engine.cache.num_blocks)), Sampling(temperature=0)

    def step(tokens: list[int], start: int) -> int:
        piece = Slice(tokens, start, len(tokens), blocks, _PROMPT, greedy, (0,))
        piece.state_from, piece.state_to = 0 if start else None, 0
        return engine.run([piece])[0][0].token

    return step


def _in_transformers(folder: str, dtype: str) -> _Step:
    import inspect

    import torch
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=getattr(torch, dtype))
    # transformers renamed this argument in the course of version 5.
    keyword = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
    kept: dict[str, object] = {}

    @torch.inference_mode()
    def step(tokens: list[int], start: int) -> int:
        result = model(torch.tensor([tokens[start:]]), use_cache=True, logits_to_keep=1, **(kept if start else {}))
        kept[keyword] = getattr(result, keyword)
        return int(result.logits[0, -1].argmax())

    return step


def _print_hand_off(engine: "Engine") -> None:
    shape, spec = engine.cache.shape, engine.spec
    assert shape.state
    print(f"\n{spec.parameter_count / 1e9:.2f} billion parameters. What a sequence holds, and so hands off, in MB:")
    print(f"| Prompt | KV of {shape.layers} layers | State of {shape.state.layers} layers | If all layers had KV |")
    print("|--:|--:|--:|--:|")
    for tokens in 100, 1000, 10_000:
        sizes = tokens * shape.token_bytes, shape.state.slot_bytes, tokens * shape.layer_bytes * len(spec.layers)
        print(f"| {tokens:,} | {' | '.join(f'{size / 1e6:,.1f}' for size in sizes)} |")
