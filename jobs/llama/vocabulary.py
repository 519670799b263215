"""A model's tokens: text to ids and back, and which of them are not text."""

import ctypes
from array import array
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import llama_cpp
lazy from llguidance import LLTokenizer
lazy from llguidance.llamacpp import lltokenizer_from_vocab

type Tokens = array[int]

_PieceBuffer = ctypes.c_char * 32
_MERGING = (llama_cpp.LLAMA_VOCAB_TYPE_BPE, llama_cpp.LLAMA_VOCAB_TYPE_SPM)
_NOT_ORDINARY = (
    llama_cpp.LLAMA_TOKEN_ATTR_CONTROL
    | llama_cpp.LLAMA_TOKEN_ATTR_USER_DEFINED
    | llama_cpp.LLAMA_TOKEN_ATTR_UNKNOWN
)


@dataclass(eq=False)
class Picture:
    """An image, and the ids that stand for it in a prompt. They last only while somebody holds it."""

    data: bytes
    tokens: Tokens = field(default_factory=lambda: array("i"))


class Vocabulary:
    def __init__(self, pointer: Any) -> None:
        self._pointer = pointer
        self._pieces: dict[int, bytes] = {}
        self.size: int = llama_cpp.llama_vocab_n_tokens(pointer)
        self.bos: int = llama_cpp.llama_vocab_bos(pointer)
        self.eos: int = llama_cpp.llama_vocab_eos(pointer)
        self.adds_bos: bool = llama_cpp.llama_vocab_get_add_bos(pointer)
        self.merges_pairs = llama_cpp.llama_vocab_type(pointer) in _MERGING

        attribute_of = llama_cpp.llama_vocab_get_attr
        special = {t: a for t in range(self.size) if (a := attribute_of(pointer, t)) & _NOT_ORDINARY}
        self.control = frozenset(t for t, a in special.items() if a & llama_cpp.LLAMA_TOKEN_ATTR_CONTROL)
        # Added tokens that `tokenize` finds in any text, whatever `parse_special` says.
        self.added = frozenset(t for t, a in special.items() if a & llama_cpp.LLAMA_TOKEN_ATTR_USER_DEFINED)
        self.special = frozenset(special)
        self.ends = frozenset(t for t in (*special, self.eos) if llama_cpp.llama_vocab_is_eog(pointer, t))

    @cached_property
    def suppressed(self) -> list[int]:
        """Tokens that the model's makers say must never be generated."""
        count = ctypes.c_int32()
        tokens = llama_cpp.llama_vocab_get_suppress_tokens(self._pointer, ctypes.byref(count))
        return [tokens[i] for i in range(count.value)]

    @cached_property
    def guidance(self) -> LLTokenizer:
        return lltokenizer_from_vocab(self._pointer, eos_token=sorted(self.ends))

    def tokenize(self, text: str, *, parse_special: bool = False, add_special: bool = False) -> Tokens:
        data = text.encode()
        room = len(data) + 8
        while True:
            buffer = (llama_cpp.llama_token * room)()
            count = llama_cpp.llama_tokenize(
                self._pointer, data, len(data), buffer, room, add_special, parse_special
            )
            if count >= 0:
                return array("i", ctypes.string_at(buffer, 4 * count))
            room = -count

    def piece(self, token: int) -> bytes:
        """A token's bytes, which may be part of a character. A control token gives its name."""
        if token < 0:
            return b""
        if (piece := self._pieces.get(token)) is None:
            buffer = _PieceBuffer()
            while (
                size := llama_cpp.llama_token_to_piece(self._pointer, token, buffer, len(buffer), 0, True)
            ) < 0:
                buffer = ctypes.create_string_buffer(-size)
            piece = self._pieces[token] = buffer.raw[:size]
        return piece

    def all_pieces(self, between: int) -> bytes:
        """Every token's bytes, with another's after each. A space before punctuation may be missing."""
        tokens = array("i", [between]) * (2 * self.size)
        tokens[::2] = array("i", range(self.size))
        ids, size = (llama_cpp.llama_token * len(tokens)).from_buffer(tokens), 0
        while True:
            buffer = ctypes.create_string_buffer(-size)
            size = llama_cpp.llama_detokenize(self._pointer, ids, len(ids), buffer, -size, False, True)
            if size >= 0:
                return buffer.raw[:size]

    def text(self, token: int) -> str:
        return self.piece(token).decode(errors="replace")
