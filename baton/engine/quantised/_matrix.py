"""Cuts a rank's part out of stored quantised matrices, and fuses the parts, without changing any value."""

import math
from collections.abc import Sequence
from functools import partial
from typing import cast

import torch
from torch import Tensor

from baton.engine.quantised._codes import Coded, Codes, Quantised, runs
from baton.models import Weight
from baton.models.quantisation import LEAST_GROUP, MOST_GROUP, Form, fused


def quantised_matrix(weight: Weight, pieces: Sequence[Coded]) -> Quantised | None:
    """None if the pieces have no form in common."""
    form = fused([each.scheme.form if each.scheme.transposed == weight.transposed else None for each in pieces])
    if not form:
        return None
    side = -2 if weight.transposed else -1
    total = weight.pieces[0].shape[side]
    own = torch.arange(total)[weight.pieces[0].part[side]]
    groups = [runs(each.scheme.form, total) if each.groups is None else each.groups for each in pieces]
    is_scattered = any(each.groups is not None for each in pieces)
    if is_scattered and not all(each.equal(groups[0]) for each in groups):
        return None
    group, order = _arrange((groups[0] if is_scattered else runs(form, total))[own])
    columns = own if order is None else own[order.clamp(max=len(own) - 1)]
    # A run starts with a real input, and never with padding.
    scale_columns = [each[columns[::group]] for each in groups]
    form = form._replace(group=group)
    return Quantised(form, partial(_read, weight, pieces, form, columns, scale_columns), order)


def _arrange(groups: Tensor) -> tuple[int, Tensor | None]:
    """A length of runs, and an order of the inputs under which each run lies within one of their `groups`."""
    ordered, order = groups.sort(stable=True)
    counts = ordered.unique_consecutive(return_counts=True)[1].tolist()
    if (run := math.gcd(MOST_GROUP, *counts)) >= LEAST_GROUP:
        return run, None if ordered.equal(groups) else order
    # A rank's edge has cut a group, or act-order has left the rank some of each.
    padding = torch.full((LEAST_GROUP,), len(groups))
    padded = [part for each in order.split(counts) for part in (each, padding[: -len(each) % LEAST_GROUP])]
    return LEAST_GROUP, torch.cat(padded)


def _read(weight: Weight, pieces: Sequence[Coded], form: Form, columns: Tensor, scale_columns: list[Tensor]) -> Codes:
    is_run = bool((columns.diff() == 1).all())
    taken = slice(int(columns[0]), int(columns[-1]) + 1) if is_run else columns
    parts = []
    for (_, _, part), coded, groups in zip(weight.pieces, pieces, scale_columns, strict=True):
        stack, rows = cast(tuple[int, ...], part[:-2]), cast(slice, part[-1 if weight.transposed else -2])
        codes, scales, offsets = coded.read(stack, rows)
        if widened := (1 << form.bits - 1) - (1 << coded.scheme.form.bits - 1):
            codes = codes + widened
        offsets = torch.zeros_like(scales) if offsets is None else offsets
        parts.append((codes[:, taken], scales[:, groups], offsets[:, groups]))
    wholes = (torch.cat(each) if len(each) > 1 else each[0].contiguous() for each in zip(*parts, strict=True))
    codes, scales, offsets = (each[list(weight.order)] if weight.order else each for each in wholes)
    return Codes(codes, scales, offsets if form.has_offsets else None)
