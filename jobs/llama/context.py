"""Evaluates batches on a llama.cpp context, whose sequences we call slots."""

import ctypes
from array import array
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import llama_cpp
import numpy as np
from numpy.typing import NDArray

from jobs.clock import SharedClock

type Floats = NDArray[np.float32]
# A slot, its next tokens, and how many of the last of them need logits.
type Run = tuple[int, array[int], int]


class CacheFullError(Exception):
    """llama.cpp found no room for a batch, and evaluated none of it."""


class Context:
    def __init__(self, pointer: Any, clock: SharedClock | None = None) -> None:
        self._clock = clock or SharedClock()
        self.pointer = pointer
        self.evaluate_seconds = 0.0
        self.threads: int = llama_cpp.llama_n_threads(pointer)
        model = llama_cpp.llama_get_model(pointer)
        self._vocabulary_size = llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(model))
        self._embedding_size = llama_cpp.llama_model_n_embd_out(model)
        self._memory: Any = llama_cpp.llama_get_memory(pointer)
        # Each slot's next position. It is not a count of tokens: an image may take fewer positions.
        self.positions = [0] * llama_cpp.llama_n_seq_max(pointer)

        size = llama_cpp.llama_n_batch(pointer)
        self._tokens = np.zeros(size, np.int32)
        self._token_positions = np.zeros(size, np.int32)
        self._outputs = np.zeros(size, np.int8)
        self._ones = np.ones(size, np.int32)
        self._slot_ids = np.arange(len(self.positions), dtype=np.int32)
        self._slot_pointers = np.zeros(size, np.uintp)
        fields: dict[str, Any] = {field[0]: field[1] for field in llama_cpp.llama_batch._fields_}
        buffers = {
            "token": self._tokens,
            "pos": self._token_positions,
            "n_seq_id": self._ones,
            "seq_id": self._slot_pointers,
            "logits": self._outputs,
        }
        self._batch = llama_cpp.llama_batch(
            **{name: ctypes.cast(buffer.ctypes.data, fields[name]) for name, buffer in buffers.items()}
        )

    def fork(self, source: int, target: int) -> None:
        """Make an empty slot continue from where another stands. The two share their cells."""
        llama_cpp.llama_memory_seq_cp(self._memory, source, target, -1, -1)
        self.positions[target] = self.positions[source]

    def clear(self, slot: int) -> None:
        llama_cpp.llama_memory_seq_rm(self._memory, slot, -1, -1)
        self.positions[slot] = 0

    def clear_all(self) -> None:
        llama_cpp.llama_memory_clear(self._memory, False)
        self.positions = [0] * len(self.positions)

    def decode(self, runs: Iterable[Run]) -> Floats:
        """Logits for the runs' outputs, in order. They may be changed, and last until the next call."""
        outputs = self._evaluate(runs)
        if not outputs:
            return np.empty((0, self._vocabulary_size), np.float32)
        return np.ctypeslib.as_array(
            llama_cpp.llama_get_logits(self.pointer), (outputs, self._vocabulary_size)
        )

    def embed(self, texts: list[array[int]]) -> list[Floats]:
        """One vector for each text, pooled as the model says."""
        self.clear_all()
        self._evaluate((slot, tokens, len(tokens)) for slot, tokens in enumerate(texts))
        vectors = (llama_cpp.llama_get_embeddings_seq(self.pointer, slot) for slot in range(len(texts)))
        return [np.ctypeslib.as_array(vector, (self._embedding_size,)) for vector in vectors]

    @property
    def pools(self) -> bool:
        return llama_cpp.llama_pooling_type(self.pointer) in (
            llama_cpp.LLAMA_POOLING_TYPE_MEAN,
            llama_cpp.LLAMA_POOLING_TYPE_CLS,
            llama_cpp.LLAMA_POOLING_TYPE_LAST,
        )

    @contextmanager
    def timed(self) -> Iterator[None]:
        started = self._clock.start()
        yield
        llama_cpp.llama_synchronize(self.pointer)
        self.evaluate_seconds += self._clock.stop(started)

    def _evaluate(self, runs: Iterable[Run]) -> int:
        tokens = array("i")
        positions: list[int] = []
        slots: list[int] = []
        outputs: list[int] = []
        for slot, run, wanted in runs:
            start = self.positions[slot]
            self.positions[slot] = end = start + len(run)
            tokens += run
            positions += range(start, end)
            slots += [slot] * len(run)
            outputs += range(len(tokens) - wanted, len(tokens))
        count = self._batch.n_tokens = len(tokens)
        if not count:
            return 0
        self._tokens[:count] = tokens
        self._token_positions[:count] = positions
        self._slot_pointers[:count] = np.array(slots) * self._slot_ids.itemsize + self._slot_ids.ctypes.data
        self._outputs[:count] = 0
        self._outputs[outputs] = 1

        with self.timed():
            status = llama_cpp.llama_decode(self.pointer, self._batch)
        if status == 1:
            raise CacheFullError
        if status:
            raise RuntimeError(f"llama_decode returned {status}")
        return len(outputs)
