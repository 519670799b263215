"""The part of sampling that reads every logit. It takes several rows at once, so that threads can share it.

Exponentials would take most of the time, so tokens are drawn by rejection from upper bounds on their weights.
"""

import math
from functools import cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

type Floats = NDArray[np.float32]

BLOCK = 256
# A float32's bits, as an integer, rise by 2**23 each time that it doubles, and evenly in between. So a
# logarithm in these units, read as a float32, lies on a chord of the exponential: high by a factor of
# at most 2 / (e ln 2).
BITS_PER_NAT = 2**23 / math.log(2)
BITS_OF_ONE = 127 * 2**23
LOOSENESS = 1.062
_FOLDS = 32
_ONES = np.ones(BLOCK, np.float32)


class Scope(NamedTuple):
    """What rows must agree on to be surveyed together. A temperature of 0 is a greedy choice."""

    temperature: float
    top_k: int


GREEDY = Scope(0, 0)


class Survey(NamedTuple):
    best: int
    # Each token's bound, and their running sum at the end of each block. A greedy choice keeps its logits.
    bounds: Floats
    sums: NDArray[np.float64] | None
    # Under top-k, the tokens that those are about.
    tokens: NDArray[np.intp] | None


def survey(logits: Floats, scope: Scope) -> list[Survey | None]:
    """For each row, or None if it has NaN or no token left. Sampling may overwrite `logits`."""
    temperature, top_k = scope
    tokens: NDArray[np.intp] | list[None] = [None] * len(logits)
    if 0 < top_k < logits.shape[1]:
        tokens = largest(logits, top_k)
        logits = np.take_along_axis(logits, tokens, axis=1)
    best = logits.argmax(axis=1).tolist()
    peaks = [logits.item(place) for place in enumerate(best)]
    sums: NDArray[np.float64] | list[None] = [None] * len(logits)
    if temperature:
        with np.errstate(invalid="ignore"):
            _to_bounds(logits, peaks, BITS_PER_NAT / temperature)
            sums = block_sums(logits)
    surveys = zip(peaks, map(Survey, best, logits, sums, tokens, strict=True), strict=True)
    return [each if math.isfinite(peak) else None for peak, each in surveys]


def largest(values: Floats, count: int) -> NDArray[np.intp]:
    """For each row, the indices of its `count` largest values, largest first. NaN counts among them."""
    rows, size = values.shape
    if size <= count * 2 * _FOLDS:
        found = _unordered_largest(values, min(count, size))
    else:
        # With a row folded, its best lie in the columns that have the best peaks, or in what is left over.
        width = size // _FOLDS
        folded = _FOLDS * width
        columns = _unordered_largest(values[:, :folded].reshape(rows, _FOLDS, width).max(axis=1), count)
        places = np.empty((rows, _FOLDS * count + size - folded), np.intp)
        places[:, : _FOLDS * count] = (columns[:, :, None] + np.arange(0, folded, width)).reshape(rows, -1)
        places[:, _FOLDS * count :] = np.arange(folded, size)
        candidates = np.take_along_axis(values, places, axis=1)
        found = np.take_along_axis(places, _unordered_largest(candidates, count), axis=1)
    order = np.lexsort((found, -np.take_along_axis(values, found, axis=1)))
    return np.take_along_axis(found, order, axis=1)


def block_sums(weights: Floats) -> NDArray[np.float64]:
    rows, whole = len(weights), weights.shape[1] // BLOCK
    sums = np.empty((rows, whole + 1))
    sums[:, :whole] = weights[:, : whole * BLOCK].reshape(rows, whole, BLOCK) @ _ONES
    sums[:, whole] = weights[:, whole * BLOCK :].sum(axis=1)
    return sums.cumsum(axis=1)


def _unordered_largest(values: Floats, count: int) -> NDArray[np.intp]:
    return values.argpartition(-count, axis=1)[:, -count:]


def _to_bounds(logits: Floats, peaks: list[float], scale: float) -> None:
    logits -= np.array([[peak - BITS_OF_ONE / scale] for peak in peaks], np.float32)
    logits *= scale
    # Against a scalar, NumPy takes five times as long.
    size = logits.shape[1]
    np.maximum(logits, _zeros(size.bit_length())[:size], out=logits)
    flat = logits.reshape(-1, copy=False)
    np.copyto(flat.view(np.int32), flat, casting="unsafe")


@cache
def _zeros(power: int) -> Floats:
    return np.zeros(2**power, np.float32)
