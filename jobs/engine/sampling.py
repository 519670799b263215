"""Chooses a token from one position's logits, without ever sorting the vocabulary."""

import math
from random import Random

import numpy as np
from numpy.typing import NDArray

from jobs.engine.survey import (
    BITS_OF_ONE,
    BITS_PER_NAT,
    BLOCK,
    GREEDY,
    LOOSENESS,
    Floats,
    Scope,
    Survey,
    block_sums,
    survey,
)
from jobs.request import Sampling

# Below this, a draw is the greedy choice anyway, and the scaled logits would overflow.
_COLDEST = 1e-4
_WORTHWHILE_SHRINKING = 32


class BrokenLogitsError(Exception):
    """The model gave NaN, or left no token to choose."""


def scope_of(sampling: Sampling) -> Scope:
    if sampling.temperature < _COLDEST or sampling.top_k == 1:
        return GREEDY
    return Scope(sampling.temperature, sampling.top_k)


def choose(logits: Floats, sampling: Sampling, random: Random) -> int:
    """Temperature applies first, then top-k, top-p and min-p. `logits` may be overwritten."""
    [surveyed] = survey(logits[None], scope_of(sampling))
    return choose_surveyed(surveyed, sampling, random)


def choose_surveyed(surveyed: Survey | None, sampling: Sampling, random: Random) -> int:
    if surveyed is None:
        raise BrokenLogitsError
    best, bounds, sums, tokens = surveyed
    place = best if sums is None else _draw_filtered(best, bounds, sums, sampling, random)
    return place if tokens is None else int(tokens[place])


def log_probabilities(logits: Floats) -> Floats:
    shifted: Floats = logits - logits.max()
    shifted -= math.log(np.exp(shifted).sum())
    if math.isnan(shifted[0]):
        raise BrokenLogitsError
    return shifted


def _draw_filtered(
    best: int, bounds: Floats, sums: NDArray[np.float64], sampling: Sampling, random: Random
) -> int:
    """Draw from all tokens, and draw again if top-p or min-p would have removed the one drawn."""
    top_p, total, peak = sampling.top_p, float(sums[-1]), _weight(bounds, best)
    # Top-p removes a tail, whose mass in bounds lies between these.
    least_tail, most_tail = (
        total * (1 - top_p) / (1 - top_p + top_p * error) for error in (LOOSENESS, 1 / LOOSENESS)
    )
    pool, tokens, dropped, refusals = bounds, None, 0.0, 0
    while True:
        place = _draw(pool, sums, random)
        bound, weight = pool[place], _weight(pool, place)
        if random.random() * float(bound) > weight:
            continue
        token = place if tokens is None else int(tokens[place])
        if weight == peak:
            return token
        if weight >= sampling.min_p * peak:
            tail = dropped + _mass_up_to(pool, bound, most_tail - dropped)
            if tail > most_tail or (tail > least_tail and _mass(pool[pool > bound]) < top_p * _mass(bounds)):
                return token
        # All that are no likelier are outside too. Dropping them pays if refusals repeat and few are left.
        refusals += 1
        if refusals > 1 and np.count_nonzero(is_likelier := pool > bound) * _WORTHWHILE_SHRINKING < len(pool):
            likelier = np.flatnonzero(is_likelier)
            pool, tokens = pool[likelier], likelier if tokens is None else tokens[likelier]
            [sums] = block_sums(pool[None])
            dropped = total - float(sums[-1])


def _mass_up_to(weights: Floats, weight: np.float32, enough: float) -> float:
    """The mass of the tokens that are no likelier than one of them, counted until it passes `enough`."""
    if weight > enough:
        return float(weight)
    mass, stride = 0.0, 64 * BLOCK
    for start in range(0, len(weights), stride):
        part = weights[start : start + stride]
        if (mass := mass + float(part @ (part <= weight))) > enough:
            break
    return mass


def _weight(bounds: Floats, place: int) -> float:
    return math.exp((bounds.view(np.int32).item(place) - BITS_OF_ONE) / BITS_PER_NAT)


def _mass(bounds: Floats) -> float:
    bits = bounds.view(np.int32) - BITS_OF_ONE
    exponents = np.multiply(bits, 1 / BITS_PER_NAT, dtype=np.float32, casting="unsafe")
    return float(np.exp(exponents, out=exponents).sum())


def _draw(weights: Floats, sums: NDArray[np.float64], random: Random) -> int:
    start = int(sums.searchsorted(random.random() * sums[-1], "right")) * BLOCK
    within = weights[start : start + BLOCK].cumsum(dtype=np.float64)
    return start + int(within.searchsorted(random.random() * within[-1], "right"))
