"""The few forms in memory that serve every quantised format, and their sizes."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Generic, Literal, NamedTuple, TypeVar

LEAST_GROUP, MOST_GROUP = 16, 128  # In memory, a group's size is a power of two between these.

_T = TypeVar("_T")


class Size(NamedTuple):
    """What a weight takes: some bits, and a share of a number as wide as an unquantised weight."""

    bits: float
    numbers: float

    def bytes(self, number_bytes: int) -> float:
        return self.bits / 8 + self.numbers * number_bytes


PLAIN = Size(0, 1)


class Form(NamedTuple):
    """A weight is scale * level + offset. Each output has a scale and an offset for every `group` inputs.

    The level of an "int" code, of 4, 5, 6 or 8 bits, is code - 2 ** (bits - 1). "fp8" is E4M3, and "fp4" is E2M1.
    """

    levels: Literal["int", "fp8", "fp4"]
    bits: int
    group: int  # 0 is all the inputs.
    has_offsets: bool = False

    @property
    def size(self) -> Size:
        return Size(self.bits, (1 + self.has_offsets) / math.gcd(self.group, MOST_GROUP))

    def size_of_part(self, own: range, inputs: int, act_order: bool) -> Size:
        """For a rank with some of the inputs. Its part of each group makes whole runs, with padding if need be."""
        group = self.group or inputs
        if act_order and group < inputs:  # It has about its share of every group.
            groups = -(-inputs // group)
            run, width = LEAST_GROUP, max(groups * LEAST_GROUP, len(own) + groups * LEAST_GROUP // 2)
        else:
            edges = own.start, *range(own.start // group * group + group, own.stop, group), own.stop
            counts = [stop - start for start, stop in pairwise(edges)]
            run = max(LEAST_GROUP, math.gcd(MOST_GROUP, *counts))
            width = sum(count + -count % run for count in counts)
        return Size(*(each * width / len(own) for each in self._replace(group=run).size))


class Scheme(NamedTuple):
    """How one matrix is stored."""

    format: str  # Chooses its decoder.
    form: Form
    block_rows: int = 1  # The outputs that share a scale.
    transposed: bool = False  # It stands for a tensor of [inputs, outputs].


class Kinds(NamedTuple, Generic[_T]):
    """Something for each kind of matrix. A router counts as dense, but is never kept quantised."""

    tables: _T
    dense: _T
    experts: _T


def fused(forms: Sequence[Form | None]) -> Form | None:
    """The least form that holds all these exactly, or None if only plain numbers do."""
    known = [form for form in forms if form]
    if len(known) < len(forms) or len({form.levels for form in known}) != 1:
        return None
    bits, group = max(form.bits for form in known), math.gcd(*(form.group for form in known))
    return Form(known[0].levels, bits, group, any(form.has_offsets for form in known))
