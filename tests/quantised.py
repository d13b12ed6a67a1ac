"""Random quantised matrices, in each form."""

import torch

from baton.engine.backends import Matrix
from baton.engine.quantised import Codes, Quantised
from baton.models.quantisation import Form

FORMS = [
    Form("int", 8, 32),
    Form("int", 8, 128, has_offsets=True),
    Form("int", 6, 16),
    Form("int", 5, 32, has_offsets=True),
    Form("int", 4, 64),
    Form("int", 4, 128, has_offsets=True),
    Form("fp8", 8, 128),
    Form("fp4", 4, 32),
]


def random_matrix(form, outputs, columns, reordered=False, seed=0):
    """A reordered one has five columns of padding, and so that many fewer inputs."""
    generator = torch.Generator().manual_seed(seed)
    codes = torch.randint(1 << form.bits, (outputs, columns), dtype=torch.uint8, generator=generator)
    if form.levels == "fp8":
        codes[codes & 127 == 127] = 0  # Not a number.
    scales, offsets = torch.randn(2, outputs, columns // form.group, generator=generator) / columns**0.5
    held = Codes(codes, scales / (1 << form.bits - 2), offsets / 4 if form.has_offsets else None)
    inputs = columns - 5 * reordered
    order = torch.randperm(columns, generator=generator).clamp(max=inputs) if reordered else None
    quantised = Quantised(form, lambda: held, order)
    return Matrix(("weight",), (outputs, inputs), torch.float32, lambda: quantised.values(inputs), quantised)
