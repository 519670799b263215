"""Tokenises the beginning that a text shares with the ones before it only once."""

import re
from array import array
from functools import cached_property

from jobs.engine.scheduler import common_length
from jobs.llama.vocabulary import Tokens, Vocabulary

# llama.cpp's patterns for words end one here, whatever stands around it. The match ends before the space.
_TO_LAST_CUT = re.compile(r".*[.,](?= [A-Za-z])", re.DOTALL)
_ACROSS_A_CUT = re.compile(rb"[.,] [A-Za-z]")
# A call on the tokenizer costs about as much as this many characters do.
_WORTH_A_CUT = 256


class Beginnings:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._text, self._tokens = "", array("i")
        # Where the last long text was cut, in characters and in tokens.
        self._cuts = [(0, 0)]

    def tokenize(self, text: str) -> Tokens:
        """The tokens that the whole text gives. Control tokens' names count."""
        if len(text) < 2 * _WORTH_A_CUT:
            return self._whole(text)
        # A cut holds only while the space and the letter after it are the same too.
        while len(self._cuts) > 1 and not text.startswith(self._text[: self._cuts[-1][0] + 2]):
            self._cuts.pop()
        start, _ = self._cuts[-1]
        shared = start + _common_characters(self._text[start:], text[start:])
        if (found := _TO_LAST_CUT.match(text, start + _WORTH_A_CUT, shared)) and self._may_cut:
            self._cuts.append((found.end(), self._tokens_before(found.end())))
        start, count = self._cuts[-1]
        self._text, self._tokens = text, self._tokens[:count] + self._whole(text[start:])
        return self._tokens

    def _tokens_before(self, cut: int) -> int:
        """In the last long text, counted from whichever side is nearer."""
        start, count = self._cuts[-1]
        if cut - start < len(self._text) - cut:
            return count + len(self._whole(self._text[start:cut]))
        return len(self._tokens) - len(self._whole(self._text[cut:]))

    def _whole(self, text: str) -> Tokens:
        return self._vocabulary.tokenize(text, parse_special=True)

    @cached_property
    def _may_cut(self) -> bool:
        """Not if a token could reach across a cut, or the tokenizer puts a space before each text."""
        vocabulary = self._vocabulary
        return (
            vocabulary.merges_pairs
            and self._whole("One.") + self._whole(" Two") == self._whole("One. Two")
            and not _ACROSS_A_CUT.search(vocabulary.all_pieces(between=self._whole("x")[0]))
        )


def _common_characters(first: str, second: str) -> int:
    length = min(len(first), len(second))
    ours, theirs = (array("i", text[:length].encode("utf-32-le")) for text in (first, second))
    return common_length(ours, theirs)
