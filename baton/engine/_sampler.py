"""Draws tokens from logits, one sequence at a time, so that a draw cannot depend on the batch."""

import numpy as np
from numpy.typing import NDArray

from baton.core._step import Sample, Sampling, Slice

_Scores = NDArray[np.floating]
_Ids = NDArray[np.intp]

_HUGE = 1e300  # Scores stay within this, so that their differences are finite.
_GOLDEN_STEP = np.uint64(0x9E3779B97F4A7C15)


def sample(logits: NDArray[np.float32], piece: Slice) -> list[Sample]:
    """Draw a token for each of the slice's choices. Penalties apply first, then temperature, top-k and top-p."""
    sampling = piece.sampling
    with np.errstate(all="ignore"):
        scores = _penalise(logits, piece)
        if sampling.temperature == 0:
            tokens = [int(scores.argmax())] * len(piece.choices)
        else:
            ids, weights = _candidates(scores, sampling)
            noises = (_uniforms(sampling.seed, choice, piece.stop, ids) for choice in piece.choices)
            tokens = [int(ids[_gumbel_max(weights, noise)]) for noise in noises]
        if not sampling.wants_logprob:
            return [Sample(token) for token in tokens]
        shifted = logits - logits.max()
        log_total = np.log(np.exp(shifted).sum(dtype=np.float64))
        return [Sample(token, float(shifted[token] - log_total)) for token in tokens]


def _penalise(logits: NDArray[np.float32], piece: Slice) -> _Scores:
    sampling = piece.sampling
    if sampling.repetition_penalty == 1 and not sampling.presence_penalty and not sampling.frequency_penalty:
        return logits
    scores = logits.astype(np.float64)
    history = np.array(piece.tokens[: piece.stop])
    seen, penalty = scores[history], sampling.repetition_penalty
    scores[history] = np.where(seen > 0, seen / penalty, seen * penalty).clip(-_HUGE, _HUGE)
    ids, counts = np.unique(history[piece.prompt_len :], return_counts=True)
    scores[ids] -= sampling.presence_penalty + sampling.frequency_penalty * counts
    return scores


def _candidates(scores: _Scores, sampling: Sampling) -> tuple[_Ids, _Scores]:
    """The tokens that top-k and top-p keep, and weights in proportion to their probabilities."""
    if not np.isfinite(scores.max()):
        scores = np.nan_to_num(scores.astype(np.float64), nan=-_HUGE, posinf=_HUGE, neginf=-_HUGE)
    if 0 < sampling.top_k < len(scores):
        ids = _highest(scores, sampling.top_k)
        scores = scores[ids]
    else:
        ids = np.arange(len(scores))
    # The division is in float64, where no valid temperature rounds to 0.
    weights = np.exp(((scores - scores.max()) / np.float64(sampling.temperature)).astype(np.float32))
    if sampling.top_p >= 1:
        return ids, weights

    # Tokens under the floor weigh less, all together, than top-p discards, so only the rest need sorting.
    total = weights.sum(dtype=np.float64)
    floor = min((1 - sampling.top_p) * total / len(weights), 1.0)
    likely = np.flatnonzero(weights >= np.float32(floor))
    running = np.sort(weights[likely])[::-1].cumsum(dtype=np.float64)
    count = min(int(running.searchsorted(sampling.top_p * total)) + 1, len(likely))
    kept = likely[_highest(scores[likely], count)]
    return ids[kept], weights[kept]


def _highest(scores: _Scores, count: int) -> _Ids:
    """The indices of the `count` highest scores. Ties go to the lower index, as in greedy decoding."""
    least = np.partition(scores, -count)[-count]
    above = np.flatnonzero(scores > least)
    return np.concatenate([above, np.flatnonzero(scores == least)[: count - len(above)]])


def _gumbel_max(weights: _Scores, uniforms: _Scores) -> int:
    """The index at which log(w) plus Gumbel noise peaks, which is where w / -log(1 - u) does."""
    # That ratio is at most w / u, so few indices can beat any good guess, and only those need a logarithm.
    bounds = weights / uniforms
    guess = bounds.argmax()
    rivals = np.flatnonzero(bounds >= min(weights[guess] / -np.log1p(-uniforms[guess]), bounds[guess]))
    return int(rivals[(weights[rivals] / -np.log1p(-uniforms[rivals])).argmax()])


def _uniforms(seed: int, choice: int, position: int, ids: _Ids) -> _Scores:
    """A uniform variate for each token: output number `id` of a SplitMix64 stream keyed by the other three."""
    key = np.zeros(1, np.uint64)
    for part in (seed, choice, position):
        key = _scramble(key + np.uint64(part) + _GOLDEN_STEP)
    bits = _scramble(ids.view(np.uint64) * _GOLDEN_STEP + key)
    # The top bits become the fraction of a float between 1 and 2. Setting the last keeps the variate above 0.
    bits >>= np.uint64(12)
    bits |= np.uint64(0x3FF0000000000001)
    uniforms = bits.view(np.float64)
    uniforms -= 1
    return uniforms


def _scramble(bits: NDArray[np.uint64]) -> NDArray[np.uint64]:
    for shift, multiplier in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        bits ^= bits >> np.uint64(shift)
        bits *= np.uint64(multiplier)
    bits ^= bits >> np.uint64(31)
    return bits
