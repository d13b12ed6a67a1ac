"""A quantised matrix on its way from a file to a back end."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from baton.models.quantisation import Form, Scheme

_FP4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


class Codes(NamedTuple):
    """A `Form` says what these mean."""

    codes: Tensor  # [outputs, inputs], a byte each.
    scales: Tensor  # [outputs, groups], in float32.
    offsets: Tensor | None  # The same.

    def values(self, form: Form, groups: Tensor | None = None) -> Tensor:
        """In float32. `groups` has each input's, where those are not simply runs of `form.group`."""
        if form.levels == "int":
            levels = self.codes.float().sub_(1 << form.bits - 1)
        else:
            levels = self.codes.view(torch.float8_e4m3fn).float() if form.levels == "fp8" else _FP4[self.codes.int()]
        groups = runs(form, levels.shape[1]) if groups is None else groups
        levels.mul_(self.scales[:, groups])
        return levels if self.offsets is None else levels.add_(self.offsets[:, groups])


class Coded(NamedTuple):
    """A stored matrix, or a stack of them, that has not been read."""

    scheme: Scheme
    # From the place in the stack, if any, and some outputs, to their codes for all the inputs.
    read: Callable[[tuple[int, ...], slice], Codes]
    groups: Tensor | None = None  # As for `Codes.values`.


class Quantised(NamedTuple):
    """A rank's matrix, that has not been read. Its inputs come in whole runs of `form.group`: 16, 32, 64 or 128."""

    form: Form
    read: Callable[[], Codes]
    # If this is given, column k of the codes multiplies input order[k]. One past the last input is padding: it is 0.
    order: Tensor | None = None

    def values(self, inputs: int) -> Tensor:
        values = self.read().values(self.form)
        if self.order is None:
            return values
        return values.new_empty(len(values), inputs + 1).index_copy_(1, self.order, values)[:, :inputs].contiguous()


def runs(form: Form, inputs: int) -> Tensor:
    return torch.arange(inputs) // (form.group or inputs)
