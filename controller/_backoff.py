"""Keeps hand-offs away from pairs of nodes whose transfers fail, for a bounded time. Pure code."""

from typing import NamedTuple

_FIRST_S = 0.25
_GROWTH = 4
_LONGEST_S = 30.0

Pair = tuple[str, ...]  # A decode node and a prefill node.


class _Rest(NamedTuple):
    until_s: float
    length_s: float


class PairBackoff:
    def __init__(self) -> None:
        self._rests: dict[Pair, _Rest] = {}

    def failed(self, pair: Pair, now: float) -> None:
        last = self._rests.get(pair)
        # One reset breaks every transfer on a connection, and counts once.
        if last is None or now >= last.until_s:
            length_s = min(last.length_s * _GROWTH, _LONGEST_S) if last else _FIRST_S
            self._rests[pair] = _Rest(now + length_s, length_s)

    def succeeded(self, pair: Pair) -> None:
        self._rests.pop(pair, None)

    def resting(self, decode_id: str, now: float) -> set[str]:
        """The prefill nodes that should not send to a decode node now."""
        return {pair[1] for pair, rest in self._rests.items() if pair[0] == decode_id and now < rest.until_s}
