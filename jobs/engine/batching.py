"""Continuous batching: runs the scheduler's steps on a context, and hands logits to their branches."""

import sys
from dataclasses import replace

from jobs.clock import SharedClock
from jobs.engine.messages import Counts
from jobs.engine.reading import Reader, Reading
from jobs.engine.row import Branch, Row
from jobs.engine.scheduler import Limits, Scheduler, Sequence, Step
from jobs.llama.context import CacheFullError, Context
lazy from jobs.llama.vision import Vision


class Batching:
    def __init__(
        self, context: Context, limits: Limits, vision: Vision | None = None, clock: SharedClock | None = None
    ) -> None:
        self._clock = clock or SharedClock()
        self._vision = vision
        self.counts = Counts()
        self._context = context
        self._reading = Reading(context.threads)
        self._scheduler = Scheduler(limits)
        self._owners: dict[Sequence, tuple[Row, Branch]] = {}
        self._finished: list[Row] = []

    @property
    def busy(self) -> bool:
        return bool(self._finished) or self._scheduler.busy

    @property
    def wanted_slots(self) -> int:
        return len(self._owners)

    def add(self, row: Row) -> None:
        if not row.unfinished:
            self._finished.append(row)
        for branch in row.branches:
            if not branch.finished:
                self._owners[branch.sequence] = (row, branch)
                self._scheduler.add(branch.sequence)

    def step(self) -> list[Row]:
        """Evaluate one batch, and return the rows that it finished."""
        if self._scheduler.busy:
            started, inside = self._clock.start(), self._context.evaluate_seconds
            step = self._scheduler.step()
            try:
                self._evaluate(step)
            except CacheFullError:
                self._retreat()
            seconds = self._clock.stop(started)
            self.counts.evaluate_seconds += self._context.evaluate_seconds - inside
            if step.is_prompt:
                self.counts.prompt_seconds += seconds
            else:
                self.counts.generation_seconds += seconds
        finished, self._finished = self._finished, []
        return finished

    def _evaluate(self, step: Step) -> None:
        context = self._context
        for slot, source in step.moves:
            if source is not None:
                context.fork(source, slot)
            elif self._scheduler.limits.alone:
                # From a cache with no history, the same row gets the same cells and so the same sums.
                context.clear_all()
            else:
                context.clear(slot)
        runs = [(sequence.slot, tokens, outputs) for sequence, tokens, outputs in step.runs]
        if self._vision and step.is_prompt:
            runs = [(slot, self._vision.evaluate(context, slot, run), outputs) for slot, run, outputs in runs]
        logits = context.decode(runs)

        if not step.is_prompt:
            self.counts.generation_steps += round(sum(len(run) for _, run, _ in runs) / len(runs))
        readers: list[Reader] = []
        at = 0
        for sequence, tokens, outputs in step.runs:
            if step.is_prompt:
                beyond = max(0, sequence.evaluated - sequence.prompt_length)
                self.counts.evaluated_prompt_tokens += max(0, len(tokens) - beyond)
            else:
                self.counts.generated_tokens += len(tokens)
            if outputs:
                readers.append((self._owners[sequence][1], at, at := at + outputs))
        self._reading.read(readers, logits)
        for branch, _, _ in readers:
            if branch.finished:
                self._scheduler.finish(branch.sequence)
                row, _ = self._owners.pop(branch.sequence)
                row.unfinished -= 1
                if not row.unfinished:
                    self._finished.append(row)

    def _retreat(self) -> None:
        """Start the unfinished sequences again, fewer at a time, keeping what they have generated.

        A sliding-window cache is sized for cells that it can reuse, and it cannot reuse shared ones.
        """
        limits = self._scheduler.limits
        if limits.alone:
            raise RuntimeError("the KV cache has no room for a single row")
        limits = replace(limits, slots=max(1, limits.slots // 2), alone=limits.slots == 1)
        print(f"the KV cache is full; going on with {limits.slots} slots", file=sys.stderr)
        unfinished = self._scheduler.unfinished()
        self._context.clear_all()
        self._scheduler = Scheduler(limits)
        for sequence in unfinished:
            sequence.evaluated = 0
            self._scheduler.add(sequence)
