"""What the type of the KV cache does to a step's time on one core, and to a pool's room."""

import time
from dataclasses import replace
from statistics import median
from typing import Any, get_args

from baton.core import KVDtype, Sampling, Slice
from baton.settings import Settings
from benchmarks.process import fetch_model

_BLOCK = 16
_GREEDY = Sampling(temperature=0)


def run(context: int = 2048, streams: int = 16, rounds: int = 7) -> None:
    from baton.engine import Engine

    folder, blocks, tokens = fetch_model(Settings().model), context // _BLOCK, list(range(context))
    tables = [list(range(stream * blocks, (stream + 1) * blocks)) for stream in range(streams)]
    prefill = Slice(tokens, 0, context, tables[0], context, _GREEDY, (0,))
    decodes = [replace(prefill, start=context - 1, blocks=table, prompt_len=context - 1) for table in tables]
    pool: dict[str, Any] = {"block_size": _BLOCK, "num_blocks": streams * blocks, "max_model_len": context}
    print(f"| KV | Bytes a token | Prefill of {context:,}, ms | Decode of 1, ms | Decode of {streams}, ms |")
    print("|---|--:|--:|--:|--:|")
    for kv_dtype in get_args(KVDtype):
        engine = Engine(folder, dtype="bfloat16", device="cpu", kernel="auto", threads=1, kv_dtype=kv_dtype, **pool)
        engine.run([prefill])
        everything = range(context), range(engine.cache.shape.layers)
        kv = engine.cache.read(tables[0], *everything)
        for table in tables[1:]:
            engine.cache.write(table, *everything, kv)
        cells = []
        for slices in [prefill], decodes[:1], decodes:
            times_s = []
            for _ in range(rounds):
                started_s = time.perf_counter()
                engine.run(slices)
                times_s.append(time.perf_counter() - started_s)
            cells.append(f"{1000 * median(times_s):,.1f}")
        print(f"| {kv_dtype} | {engine.cache.shape.token_bytes:,} | {' | '.join(cells)} |")
