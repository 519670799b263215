"""Decides what each batch holds. It is pure, and sees only token ids.

Sequences arrive with shared prefixes side by side. Each shared stretch is evaluated once, as a sequence
of its own, and whatever continues it is forked from its very end. No cache is ever cut back, so the same
schedule is right for full attention, sliding windows and recurrent state.
"""

from array import array
from collections import deque
from dataclasses import dataclass, field

import numpy as np

from jobs.engine.shapes import even_runs, fast_size, full_runs


@dataclass(frozen=True)
class Limits:
    slots: int
    sequences: int
    cache_tokens: int
    batch_tokens: int
    outputs: int
    # With one slot: share nothing, so that no row's batches depend on another row.
    alone: bool = False
    # Batches of these sizes cost more for each token than smaller ones do.
    slow_sizes: range = range(0)
    # Attention costs more than a narrower batch loses, as on a CPU.
    even_runs: bool = False


@dataclass(eq=False, slots=True)
class Sequence:
    """Tokens to evaluate. Its owner appends to them after reading logits, or else finishes it."""

    tokens: array[int]
    # The most tokens that will ever be evaluated for it.
    capacity: int
    # Logits are wanted at this position and after it.
    first_output: int
    prompt_length: int
    # A beginning that sequences still to come are known to share.
    stem: int = 0

    # The tokens that it found evaluated for an earlier sequence.
    cached: int = 0
    evaluated: int = 0
    slot: int = -1
    # The tokens that it may share with the sequence added before it.
    common: int = 0
    parent: Sequence | None = None
    # Admitted children that have not forked from it yet.
    waiting: list[Sequence] = field(default_factory=list)
    # Its cells stay taken until it and all its descendants are gone.
    users: int = 1


@dataclass(frozen=True)
class Step:
    # To do first, in order: a slot, and the slot to fork it from or None to clear it.
    moves: list[tuple[int, int | None]]
    # A sequence, its next tokens, and how many of the last of them need logits.
    runs: list[tuple[Sequence, array[int], int]]
    is_prompt: bool


def common_length(first: array[int], second: array[int]) -> int:
    limit = min(len(first), len(second))
    if not limit:
        return 0
    differs = np.frombuffer(first, np.int32, limit) != np.frombuffer(second, np.int32, limit)
    index = int(differs.argmax())
    return index if differs[index] else limit


def wave_size(slots: int) -> int:
    """Waiting for this many free slots makes fewer and fuller prompt batches."""
    return max(1, slots // 8)


class Scheduler:
    def __init__(self, limits: Limits) -> None:
        self.limits = limits
        # The output layer is a batch of its own, of the positions that need logits.
        self._outputs = fast_size(limits.outputs, limits.slow_sizes)
        self._queue: deque[Sequence] = deque()
        self._last_added = array("i")
        self._free_slots = list(reversed(range(limits.sequences)))
        self._free_cells = limits.cache_tokens
        # The prefixes of the sequence admitted last, shortest first: later ones may fork from them.
        self._path: list[Sequence] = []
        # Prefixes off the path, whose slots are freed when their last child has forked.
        self._left: list[Sequence] = []
        # Dicts serve as ordered sets.
        self._prefixes: dict[Sequence, None] = {}
        self._prompting: dict[Sequence, None] = {}
        self._generating: dict[Sequence, None] = {}
        self._running: dict[Sequence, None] = {}
        self._moves: list[tuple[int, int | None]] = []

    @property
    def busy(self) -> bool:
        return bool(self._queue or self._running)

    def unfinished(self) -> list[Sequence]:
        return [*self._running, *self._queue]

    def add(self, sequence: Sequence) -> None:
        if sequence.capacity > self.limits.cache_tokens:
            raise ValueError("a sequence is larger than the cache")
        shareable = sequence.tokens[: 0 if self.limits.alone else sequence.first_output]
        sequence.common = common_length(self._last_added, shareable)
        self._last_added = shareable
        self._queue.append(sequence)

    def finish(self, sequence: Sequence) -> None:
        del self._running[sequence]
        self._generating.pop(sequence, None)
        self._prompting.pop(sequence, None)
        self._release(sequence)

    def step(self) -> Step:
        """The next batch. It is never empty while the scheduler is busy."""
        for prefix in [p for p in (*self._path, *self._left) if p.evaluated == len(p.tokens)]:
            self._fork_children(prefix)
        self._admit_wave()
        # Prompts and generation never share a batch: one token from each slot lets llama.cpp attend to
        # each slot's cells alone. Prefixes go first, since other sequences wait for them.
        is_prompt = bool(self._prefixes or self._prompting)
        line = [*self._prefixes, *self._prompting] if is_prompt else list(self._generating)
        wanted = [len(sequence.tokens) - sequence.evaluated for sequence in line]
        if self.limits.even_runs and not is_prompt and max(wanted) > 1 and _share_little(line):
            lengths = even_runs(wanted[: self._outputs], self.limits.batch_tokens, self.limits.slow_sizes)
        else:
            lengths = full_runs(wanted, self.limits.batch_tokens, self.limits.slow_sizes)
        runs = self._take(line, lengths)
        moves, self._moves = self._moves, []
        return Step(moves, runs, is_prompt)

    def _take(self, line: list[Sequence], lengths: list[int]) -> list[tuple[Sequence, array[int], int]]:
        runs, outputs_left = [], self._outputs
        for sequence, length in zip(line, lengths, strict=False):
            start = sequence.evaluated
            outputs_from = max(start, sequence.first_output)
            end = min(start + length, outputs_from + outputs_left)
            if end == start:
                continue
            outputs = max(0, end - outputs_from)
            runs.append((sequence, sequence.tokens[start:end], outputs))
            outputs_left -= outputs
            sequence.evaluated = end
            if end == len(sequence.tokens):
                self._prefixes.pop(sequence, None)
                if sequence in self._running:
                    # To the back of the line, since a batch may not take them all.
                    del (self._prompting if sequence in self._prompting else self._generating)[sequence]
                    self._generating[sequence] = None
        return runs

    def _admit_wave(self) -> None:
        wave = min(len(self._queue), wave_size(self.limits.slots))
        if not (self._prefixes or self._prompting) and self.limits.slots - len(self._running) < wave:
            return
        while self._queue and len(self._running) < self.limits.slots and self._admit(self._queue[0]):
            self._queue.popleft()

    def _admit(self, sequence: Sequence) -> bool:
        """Start a sequence if its prompt and its whole answer have room, so that it is never cut short."""
        while self._path and len(self._path[-1].tokens) > sequence.common:
            self._leave_path()
        cached = len(self._path[-1].tokens) if self._path else 0
        ends = self._branch_points(cached)
        # Spare sequences bound the path, so that a slot is always left for the sequence itself.
        spare = self.limits.sequences - self.limits.slots - len(self._path)
        ends = ends[: max(0, spare)]
        if sequence.capacity - cached > self._free_cells or len(ends) >= len(self._free_slots):
            return False
        for end in ends:
            prefix = Sequence(sequence.tokens[:end], end, end, sequence.prompt_length)
            self._start(prefix)
            self._path.append(prefix)
        sequence.cached = cached
        self._running[sequence] = None
        self._start(sequence)
        return True

    def _branch_points(self, cached: int) -> list[int]:
        """Where later sequences part from the next one, beyond its first `cached` tokens, ascending."""
        upcoming = iter(self._queue)
        sequence = next(upcoming)
        # Shared with the one before, yet not on the path: it arrived after that one had started.
        points = {sequence.common, sequence.stem}
        shared = sequence.first_output
        for later in upcoming:
            shared = min(shared, later.common)
            if shared <= cached:
                break
            points.add(shared)
        return sorted(point for point in points if point > cached)

    def _start(self, sequence: Sequence) -> None:
        sequence.slot = self._free_slots.pop()
        sequence.parent = parent = self._path[-1] if self._path else None
        self._free_cells -= _own_cells(sequence)
        if parent is None:
            self._make_ready(sequence)
            return
        parent.users += 1
        parent.waiting.append(sequence)
        if parent.evaluated == len(parent.tokens):
            self._fork_children(parent)

    def _make_ready(self, sequence: Sequence) -> None:
        (self._prompting if sequence in self._running else self._prefixes)[sequence] = None

    def _fork_children(self, prefix: Sequence) -> None:
        for child in prefix.waiting:
            self._moves.append((child.slot, prefix.slot))
            child.evaluated = prefix.evaluated
            self._make_ready(child)
        prefix.waiting.clear()
        if prefix in self._left:
            self._left.remove(prefix)
            self._release(prefix)

    def _leave_path(self) -> None:
        prefix = self._path.pop()
        if prefix.waiting:
            self._left.append(prefix)
        else:
            self._release(prefix)

    def _release(self, sequence: Sequence) -> None:
        self._moves.append((sequence.slot, None))
        self._free_slots.append(sequence.slot)
        node: Sequence | None = sequence
        while node is not None:
            node.users -= 1
            if node.users:
                break
            self._free_cells += _own_cells(node)
            node = node.parent


def _share_little(line: list[Sequence]) -> bool:
    """Attending slot by slot reads a prefix once for each token, and attending together once for many."""
    shared = sum(len(sequence.parent.tokens) for sequence in line if sequence.parent)
    return 3 * shared < 2 * sum(sequence.evaluated for sequence in line)


def _own_cells(sequence: Sequence) -> int:
    return sequence.capacity - (len(sequence.parent.tokens) if sequence.parent else 0)
