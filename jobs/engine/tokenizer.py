"""Turns a rendered prompt into tokens, so that a template's control tokens count and a row's do not.

Before rendering, `protect` breaks every control token's name in a row's text with a mark. `encode`
then parses only the names that are whole, and removes the marks from what stays text.
"""

import re
from array import array
from functools import cached_property, lru_cache
from typing import Any

from jobs.engine.beginnings import Beginnings
from jobs.llama.vocabulary import Tokens, Vocabulary

# A Unicode noncharacter. Where a row holds one, it is doubled.
_MARK = "\ufdd0"
# Where an image stands in a rendered prompt.
IMAGE = "<__media__>"
_MARKS = re.compile(f"{_MARK}({_MARK}?)")


class Tokenizer:
    def __init__(self, vocabulary: Vocabulary, template: str) -> None:
        self.vocabulary = vocabulary
        names = {vocabulary.text(token): token for token in vocabulary.special}
        # Some vocabularies list whitespace and HTML tags as added tokens: those are ordinary text.
        self._ids = {
            name: token
            for name, token in names.items()
            if len(name) > 1
            and (token not in vocabulary.added or "|" in name or (name[0] in "<[" and name in template))
        }
        self._not_text = frozenset(self._ids.values()) & (vocabulary.control | vocabulary.added)
        self._name = re.compile(_alternatives([*self._ids, IMAGE]))
        # Rows repeat their system prompt, and llama.cpp tokenises between control tokens independently.
        self._segment = lru_cache(maxsize=64)(self._encode_segment)
        self._beginnings = Beginnings(vocabulary)

    def protect(self, value: Any) -> Any:
        """Text, or JSON that holds text, in which `encode` will find no control token."""
        if isinstance(value, str):
            value = value.replace(_MARK, _MARK * 2)
            while self._name.search(value):
                value = self._name.sub(lambda found: found[0][0] + _MARK + found[0][1:], value)
        elif isinstance(value, list):
            return [self.protect(item) for item in value]
        elif isinstance(value, dict):
            return {self.protect(key): self.protect(item) for key, item in value.items()}
        return value

    def encode(self, text: str) -> Tokens:
        tokens = array("i")
        start = 0
        for found in self._name.finditer(text):
            tokens += self._segment(text[start : found.start()])
            start = found.start()
        return tokens + self._segment(text[start:])

    def with_bos(self, tokens: Tokens) -> Tokens:
        """One BOS where the model wants one, whether or not its template wrote it."""
        bos = array("i", [self.vocabulary.bos])
        return bos + tokens if self.vocabulary.adds_bos and tokens[:1] != bos else tokens

    def _encode_segment(self, segment: str) -> Tokens:
        """A control token's name, or the start of the prompt, and the text up to the next name."""
        if _MARK not in segment:
            return self._beginnings.tokenize(segment)
        tokens = array("i")
        if found := self._name.match(segment):
            tokens.append(self._ids[found[0]])
            segment = segment[found.end() :]
        for token in self.vocabulary.tokenize(_MARKS.sub(r"\1", segment)):
            if token in self._not_text:
                tokens.extend(self._byte_tokens[byte] for byte in self.vocabulary.piece(token))
            else:
                tokens.append(token)
        return tokens

    @cached_property
    def _byte_tokens(self) -> dict[int, int]:
        pieces = ((self.vocabulary.piece(token), token) for token in range(self.vocabulary.size))
        return {piece[0]: token for piece, token in pieces if len(piece) == 1}


def _alternatives(names: list[str]) -> str:
    """A pattern for the names, longest first, grouped by how they begin: there can be thousands."""
    groups: dict[str, list[str]] = {}
    for name in sorted(names, key=len, reverse=True):
        groups.setdefault(name[:2], []).append(re.escape(name[2:]))
    return "|".join(f"{re.escape(head)}(?:{'|'.join(tails)})" for head, tails in groups.items())
