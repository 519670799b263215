"""Packs whole rows into batches for embedding: a row split over two batches would be pooled wrongly."""

import time
from collections import deque
from itertools import islice

import numpy as np

from jobs.engine.messages import Counts
from jobs.engine.row import Row
from jobs.engine.scheduler import Limits
from jobs.llama.context import Context

# How far down the queue to look for rows that fill the rest of a batch.
_LOOKAHEAD = 256


class Embedding:
    def __init__(self, context: Context, limits: Limits) -> None:
        self.counts = Counts()
        self._context = context
        self._limits = limits
        self._queue: deque[Row] = deque()

    @property
    def busy(self) -> bool:
        return bool(self._queue)

    @property
    def wanted_slots(self) -> int:
        return len(self._queue)

    def add(self, row: Row) -> None:
        self._queue.append(row)

    def step(self) -> list[Row]:
        started, inside = time.perf_counter(), self._context.evaluate_seconds
        rows = self._pack()
        vectors = self._context.embed([row.questions[0].prompt.tokens for row in rows])
        for row, vector in zip(rows, vectors, strict=True):
            row.embedding = (vector / (np.linalg.norm(vector) or 1)).astype("<f4").tobytes()
        self.counts.evaluated_prompt_tokens += sum(row.tokens for row in rows)
        self.counts.evaluate_seconds += self._context.evaluate_seconds - inside
        self.counts.prompt_seconds += time.perf_counter() - started
        return rows

    def _pack(self) -> list[Row]:
        rows: list[Row] = []
        room = min(self._limits.batch_tokens, self._limits.cache_tokens)
        for row in islice(self._queue, _LOOKAHEAD):
            if row.tokens <= room and len(rows) < self._limits.slots:
                rows.append(row)
                room -= row.tokens
        for row in rows:
            self._queue.remove(row)
        return rows
