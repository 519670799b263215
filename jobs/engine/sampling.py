"""Chooses a token from one position's logits, without ever sorting the vocabulary."""

import math
from random import Random

import numpy as np
from numpy.typing import NDArray

from jobs.engine.survey import (
    BITS_OF_ONE,
    BITS_PER_NAT,
    BLOCK,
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
_DRAWS_FROM_BOUNDS = 3


class BrokenLogitsError(Exception):
    """The model gave NaN, or left no token to choose."""


def scope_of(sampling: Sampling) -> Scope:
    if sampling.temperature < _COLDEST or sampling.top_k == 1:
        return Scope(0, 0)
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
    bits, tail = bounds.view(np.int32), (1 - sampling.top_p) * sums[-1]
    for _ in range(_DRAWS_FROM_BOUNDS):
        token = _draw(bounds, sums, random)
        while random.random() * bounds[token] > math.exp((int(bits[token]) - BITS_OF_ONE) / BITS_PER_NAT):
            token = _draw(bounds, sums, random)
        weight = math.exp(int(bits[token] - bits[best]) / BITS_PER_NAT)
        if weight == 1:
            return token
        if weight >= sampling.min_p:
            no_likelier = _mass_up_to(bounds, bounds[token], tail * LOOSENESS)
            if no_likelier > tail * LOOSENESS:
                return token
            if no_likelier > tail / LOOSENESS:
                break
    # The bounds cannot tell, or the filters remove most of the mass.
    exponents = np.multiply(bits - bits[best], 1 / BITS_PER_NAT, dtype=np.float32, casting="unsafe")
    return _keep_or_redraw(token, np.exp(exponents, out=exponents), sampling, random)


def _keep_or_redraw(token: int, weights: Floats, sampling: Sampling, random: Random) -> int:
    [sums] = block_sums(weights[None])
    nucleus = sampling.top_p * sums[-1]
    while True:
        weight, tail = weights[token], sums[-1] - nucleus
        if weight == 1 or (weight >= sampling.min_p and _mass_up_to(weights, weight, tail) > tail):
            return token
        # All that are no likelier are outside too, so each round removes about half of the mass.
        weights *= (weights > weight) & (weights >= sampling.min_p)
        [sums] = block_sums(weights[None])
        token = _draw(weights, sums, random)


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


def _draw(weights: Floats, sums: NDArray[np.float64], random: Random) -> int:
    start = int(sums.searchsorted(random.random() * sums[-1], "right")) * BLOCK
    within = weights[start : start + BLOCK].cumsum(dtype=np.float64)
    return start + int(within.searchsorted(random.random() * within[-1], "right"))
