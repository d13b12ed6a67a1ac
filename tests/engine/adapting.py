"""Runs one prompt under several adapters in the same steps."""

from dataclasses import replace
from itertools import pairwise

import torch

from tests.adapters import peft_model
from tests.checkpoints import reference_logits
from tests.engine.driving import piece, random_tokens, scattered_tables

STOPS = 9, 38, 39, 40  # Two chunks and two decodes.


def logprobs_together(engine, digests, stops=STOPS):
    """[adapters, rows, vocab]: after the last token of each step but the first, which thus wants no row at all."""
    tokens, tables = random_tokens(stops[-1]), scattered_tables(engine.cache, [stops[-1]] * len(digests))
    logits = []
    for start, stop in pairwise((0, *stops)):
        slices = [
            replace(piece(tokens, start, stop, table, choices=(0,) * bool(start)), prompt_len=stops[1], adapter=digest)
            for digest, table in zip(digests, tables, strict=True)
        ]
        for index, each in enumerate(slices if engine.cache.shape.state else ()):
            each.state_from, each.state_to = index if start else None, index
        logits.append(engine.logits(slices))
    return torch.stack(logits[1:], dim=1).log_softmax(2)


def pefts_logprobs(base, adapters, stops=STOPS):
    tokens, rows = random_tokens(stops[-1]), [stop - 1 for stop in stops[1:]]
    expected = torch.stack([reference_logits(peft_model(base, each), tokens)[rows] for each in adapters]).log_softmax(2)
    for one, other in pairwise(expected):
        assert (one - other).abs().max() > 0.05, "an adapter changes too little for a test"
    return expected
