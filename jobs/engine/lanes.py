"""Deals rows to a replica's lanes. Each has its own cache and thread, so the GPU works for one while the
host samples and prepares a batch for another."""

import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import pairwise
from queue import Empty, SimpleQueue
from typing import NoReturn

from jobs.engine.batching import Batching
from jobs.engine.embedding import Embedding
from jobs.engine.messages import Counts, Report
from jobs.engine.row import Row
from jobs.engine.scheduler import common_length, wave_size
from jobs.planning.replica import Replica

type Lane = Batching | Embedding

_REPORT_SECONDS = 0.25
# What two lanes both evaluate is waste. It may be this share of a portion's own tokens and, for the
# beginning that all rows of a chunk have, which a lane keeps for the next, this share of the chunk's.
_CUT_WASTE = 0.01
_STEM_WASTE = 0.1


class Lanes:
    def __init__(self, replica: Replica, say: Callable[[Report], None]) -> None:
        self._replica = replica
        self._say = say
        self._portions: SimpleQueue[list[Row]] = SimpleQueue()

    def deal(self, rows: list[Row], report: Report) -> None:
        self._say(report)
        for portion in portions(rows, self._replica.lanes):
            self._portions.put(portion)

    def drive(self, lane: Lane) -> NoReturn:
        reported = time.monotonic()
        while True:
            self._fill(lane)
            answers = [answer for row in lane.step() for answer in row.answers()]
            if answers or time.monotonic() - reported > _REPORT_SECONDS:
                self._say(Report(answers, counts=lane.counts))
                lane.counts, reported = Counts(), time.monotonic()

    def _fill(self, lane: Lane) -> None:
        """Takes no rows that another lane could start sooner."""
        slots, alone = self._replica.slots, self._replica.lanes == 1
        if alone or lane.wanted_slots <= slots - wave_size(slots):
            with suppress(Empty):
                while alone or lane.wanted_slots < slots:
                    for row in self._portions.get(block=not lane.busy):
                        lane.add(row)


def portions(rows: list[Row], lanes: int) -> Iterator[list[Row]]:
    """Cuts sorted rows where neighbours share little, and marks the stem that all portions begin with."""
    if lanes == 1 or len(rows) < 2:
        yield rows
        return
    prompts = [row.questions[0].prompt.tokens for row in rows]
    shared = [common_length(a, b) for a, b in pairwise(prompts)]
    stem = min(shared)
    shared.insert(0, stem)
    own = [row.tokens - common for row, common in zip(rows, shared, strict=True)]
    free = stem if (lanes - 1) * stem <= _STEM_WASTE * sum(own) else 0
    start = tokens = 0
    for place, row in enumerate(rows):
        if tokens and shared[place] - free <= _CUT_WASTE * tokens:
            yield rows[start:place]
            start, tokens = place, 0
        tokens += own[place]
        for branch in row.branches:
            branch.sequence.stem = min(stem, branch.sequence.first_output)
    yield rows[start:]
