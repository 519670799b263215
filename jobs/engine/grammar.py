"""Holds a response to a JSON Schema or a regular expression, through llguidance."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
lazy from llguidance import LLMatcher

from jobs.errors import RowError
from jobs.llama.vocabulary import Vocabulary
from jobs.request import Constraint

_FEW_TOKENS = 2000


class Mask(NamedTuple):
    """The tokens that may come next or, where those are most, as inside a string, the ones that may not."""

    tokens: NDArray[np.intp]
    forbids: bool

    @property
    def is_wide(self) -> bool:
        return self.forbids or len(self.tokens) > _FEW_TOKENS

    def allows(self, token: int) -> bool:
        return (token in self.tokens) != self.forbids

    def plus(self, token: int) -> Mask:
        """For a token that it does not allow."""
        return Mask(
            self.tokens[self.tokens != token] if self.forbids else np.append(self.tokens, token), self.forbids
        )


class Grammar:
    """One response's place in its constraint."""

    def __init__(self, vocabulary: Vocabulary, constraint: Constraint) -> None:
        compiled = _compile(vocabulary, constraint)
        if isinstance(compiled, str):
            name = "JSON Schema" if constraint.kind == "json" else "regular expression"
            raise RowError(f"the {name} cannot be used: {compiled}")
        self._start = compiled
        self._size = vocabulary.size
        self._copy: LLMatcher | None = None

    @property
    def _matcher(self) -> LLMatcher:
        # Copied on first use, so that rows in the queue hold no parser.
        if self._copy is None:
            self._copy = self._start.deep_copy()
        return self._copy

    @property
    def complete(self) -> bool:
        """Nothing but the end can follow."""
        return self._matcher.is_stopped()

    @property
    def satisfied(self) -> bool:
        """The text so far would do as the whole response."""
        return self._matcher.is_accepting()

    def mask(self) -> Mask:
        bits = self._matcher.compute_bitmask()
        self._check()
        return _unpacked(bits, self._size)

    def allows(self, token: int) -> bool:
        """Far quicker than a mask."""
        return self._matcher.validate_tokens([token]) == 1

    def forced(self) -> list[int]:
        """The tokens that must come next. They need no logits, and so no step of their own."""
        return self._matcher.compute_ff_tokens()

    def consume(self, tokens: list[int]) -> None:
        self._matcher.consume_tokens(tokens)
        self._check()

    def _check(self) -> None:
        if self._matcher.is_error():
            raise RowError(f"the constraint could not be followed: {self._matcher.get_error()}")


@lru_cache(maxsize=256)
def _compile(vocabulary: Vocabulary, constraint: Constraint) -> LLMatcher | str:
    """A matcher at its start, or why there is none."""
    try:
        if constraint.kind == "regex":
            grammar = LLMatcher.grammar_from_regex(constraint.source)
        else:
            # With free whitespace no token is ever forced, and a weak model can pad for ever.
            grammar = LLMatcher.grammar_from_json_schema(
                constraint.source,
                defaults={"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "},
            )
    except ValueError as error:
        return str(error)
    matcher = LLMatcher(vocabulary.guidance, grammar, log_level=0)
    return matcher.get_error() or matcher


@lru_cache(maxsize=128)
def _unpacked(bits: bytes, size: int) -> Mask:
    allowed = np.unpackbits(np.frombuffer(bits, np.uint8), count=size, bitorder="little").view(bool)
    forbids = bool(2 * np.count_nonzero(allowed) > size)
    return Mask(np.flatnonzero(allowed != forbids), forbids)
