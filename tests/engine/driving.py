"""Drives an engine as a scheduler would."""

import random

from baton.core import Sampling, Slice
from baton.engine import Engine
from baton.engine.backends import Matrix
from baton.hardware import cpu_kernels

KERNELS = [*cpu_kernels(), "torch"]
GREEDY = Sampling(temperature=0)


def make_engine(folder, **settings):
    """An engine whose pool is full of NaN, so that reading any slot too many spoils a result."""
    defaults = {"dtype": "float32", "device": "cpu", "kernel": "auto", "block_size": 16, "num_blocks": 64}
    defaults["state_slots"] = settings.get("num_blocks", 64)
    engine = Engine(folder, **(defaults | {"max_model_len": 2048, "threads": 1} | settings))
    engine.cache.pages.fill_(float("nan"))
    if engine.cache.states:
        engine.cache.states.values.fill_(float("nan"))
    return engine


def matrix(values):
    return Matrix(("weight",), tuple(values.shape), values.dtype, lambda: values)


def random_tokens(count, seed=0, vocab_size=256):
    return random.Random(seed).choices(range(vocab_size), k=count)


def scattered_tables(cache, lengths):
    """A block table for a sequence of each length, with the blocks in no order."""
    free = random.Random(0).sample(range(cache.num_blocks), cache.num_blocks)
    return [[free.pop() for _ in range(-(-length // cache.block_size))] for length in lengths]


def piece(tokens, start, stop, blocks, sampling=GREEDY, choices=(0,)):
    return with_state(Slice(tokens, start, stop, blocks, len(tokens), sampling, choices))


def with_state(own):
    """A sequence's recurrent state, if the model has one, stays in the slot with the number of its first block."""
    own.state_to = own.blocks[0] if own.blocks else None
    own.state_from = own.state_to if own.start else None
    return own


def generate(engine, prompts, count, chunk=2048, sampling=GREEDY):
    """Continue the prompts together. Short ones decode in the steps that prefill chunks of the long ones."""
    tables = scattered_tables(engine.cache, [len(prompt) + count for prompt in prompts])
    slices = [Slice(list(p), 0, 0, table, len(p), sampling, ()) for p, table in zip(prompts, tables, strict=True)]
    while running := [each for each in slices if len(each.tokens) < each.prompt_len + count]:
        for each in running:
            each.start, each.stop = each.stop, min(each.stop + chunk, len(each.tokens))
            each.choices = (0,) if each.stop == len(each.tokens) else ()
            with_state(each)
        for each, samples in zip(running, engine.run(running), strict=True):
            each.tokens += [drawn.token for drawn in samples]
    return [each.tokens[each.prompt_len :] for each in slices]
