"""Keeps a child answering rows: restarts it, finds what kills it, and grows its context."""

import signal
import time
from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass
from itertools import batched
from pathlib import Path

from jobs.answer import Answer
from jobs.engine.messages import Counts, Ready, Refused, Report, Setup, Submit, Wording
from jobs.engine.process import Child, ChildGoneError
from jobs.errors import WorkerError
from jobs.llama.allocation import Allocation
from jobs.llama.build import illegal_instruction
from jobs.models.files import ModelFiles
from jobs.planning.node import NodePlan
from jobs.planning.replica import Replica

type Rows = list[tuple[int, bytes]]

# Each restart loads the model again, so the rows under suspicion are split many ways at once.
_SUSPECT_GROUPS = 8
_MOST_FAILED_STARTS = 3
# Finding one bad row among 30,000 takes fewer crashes than this.
_MOST_UNEXPLAINED = 8


@dataclass(frozen=True)
class EngineOptions:
    wording: Wording
    # The most tokens that the context may grow to, or None if it is fixed.
    growth_limit: int | None
    reproducible: bool
    hang_seconds: float
    llama_log: Path
    log: Callable[[str], None]
    # Called after a crash. It raises if the hardware is to blame.
    check_devices: Callable[[], None]


@dataclass
class _Group:
    rows: Rows
    # It runs with nothing else in the child.
    suspect: bool = False
    # The context has grown as far as it can for these rows.
    settled: bool = False


class Engine:
    """Answers rows on one replica. Nothing here blocks for longer than a poll's timeout."""

    def __init__(self, files: ModelFiles, replica: Replica, plan: NodePlan, options: EngineOptions) -> None:
        self.replica = replica
        self.options = options
        self.allocation: Allocation | None = None
        self.counts = Counts()
        self.load_seconds = 0.0
        self.restarts = 0
        self.pending = 0
        self._files = files
        self._plan = plan
        self._child: Child | None = None
        self._started = 0.0
        self.ready = False
        self._failed_starts = 0
        self._backlog: deque[_Group] = deque()
        self._sent: dict[int, bytes] = {}
        self._isolating = False
        self._too_long: list[tuple[int, int, bytes]] = []
        self._crashes_alone: Counter[int] = Counter()
        self._unexplained = 0
        self._answers: list[Answer] = []

    @property
    def appetite(self) -> int:
        return 2 * self.replica.total_slots

    def start(self) -> None:
        setup = Setup(self._files, self.replica, self.options.reproducible, prove=self.restarts > 0)
        environment = self._plan.child_environment(self.replica)
        self._child = Child(setup, self.options.llama_log, environment, self.options.hang_seconds)
        self._started = time.monotonic()

    def submit(self, rows: Rows) -> None:
        self.pending += len(rows)
        self._backlog.append(_Group(rows))

    def poll(self, timeout_seconds: float) -> list[Answer]:
        if self._too_long and not self._sent:
            self._grow()
        if self._child is None and self._backlog:
            self.start()
        if self._child is None:
            time.sleep(timeout_seconds)
            return self._take_answers()
        try:
            self._feed(self._child)
            self._listen(self._child, timeout_seconds)
            # A refused allocation ends the child, and the next poll starts a smaller one.
            if self._child and (self._sent or not self.ready):
                self._child.check_alive(loading=not self.ready)
        except ChildGoneError as error:
            self._recover(self._child.output(), error)
        return self._take_answers()

    def flush(self) -> list[Answer]:
        """The answers that are finished by now."""
        if self._child and self.ready:
            try:
                self._listen(self._child, 0)
            except ChildGoneError:
                self.close()
        return self._take_answers()

    def close(self) -> None:
        """Free the devices. Rows in flight, and later ones, would start a new child."""
        if self._child:
            self._child.end()
        if self._sent:
            self._backlog.appendleft(_Group(list(self._sent.items()), suspect=self._isolating))
        self._child, self.ready, self._sent = None, False, {}

    def _take_answers(self) -> list[Answer]:
        answers, self._answers = self._answers, []
        self.pending -= len(answers)
        return answers

    def _feed(self, child: Child) -> None:
        # Rows wait for Ready, so that a failure before it is never blamed on them.
        while self.ready and self._backlog and not self._too_long:
            group = self._backlog[0]
            if not self._sent:
                child.expect()
            elif group.suspect or self._isolating:
                return
            self._backlog.popleft()
            self._isolating = group.suspect
            self._sent.update(group.rows)
            growth_limit = None if group.settled else self.options.growth_limit
            child.send(Submit(group.rows, self.options.wording, growth_limit or self.replica.context))

    def _listen(self, child: Child, timeout_seconds: float) -> None:
        while reply := child.receive(timeout_seconds):
            timeout_seconds = 0
            match reply:
                case Report():
                    self._note(reply)
                case Ready(allocation):
                    self.allocation = allocation
                    self._plan.check(self.replica, allocation)
                    self.load_seconds += time.monotonic() - self._started
                    self.ready, self._failed_starts = True, 0
                case Refused(reason):
                    if not self._shrink(child.output()):
                        raise WorkerError(reason, "bad_model", repeats=True)
                    return

    def _note(self, report: Report) -> None:
        for answer in report.answers:
            del self._sent[answer.row]
        self._answers += report.answers
        self._too_long += [(tokens, row, self._sent.pop(row)) for row, tokens in report.too_long.items()]
        if report.counts:
            self.counts.add(report.counts)

    def _grow(self) -> None:
        """Load again for the longest waiting row that the devices can hold. Longer ones then fail."""
        waiting, self._too_long = self._too_long, []
        for tokens in sorted({tokens for tokens, _, _ in waiting}, reverse=True):
            if grown := self._plan.grown(self.replica, tokens):
                self.close()
                self.replica = grown
                break
        self._backlog.appendleft(_Group([(row, request) for _, row, request in waiting], settled=True))

    def _shrink(self, llama_output: str) -> bool:
        """Change to a smaller plan if the child ran out of memory."""
        smaller = self._plan.after_failure(self.replica, llama_output)
        if smaller:
            self.close()
            self.replica = smaller
            self.restarts += 1
        return smaller is not None

    def _recover(self, llama_output: str, error: ChildGoneError) -> None:
        self.options.log(f"llama.cpp {error}; see {self.options.llama_log}")
        self.options.check_devices()
        if error.signal_number == signal.SIGILL:
            raise illegal_instruction()
        if self._shrink(llama_output):
            return
        if not self.ready:
            self._failed_starts += 1
            if self._failed_starts == _MOST_FAILED_STARTS:
                raise self._machine_fault(error)
        suspects, self._sent = list(self._sent.items()), {}
        self.close()
        self.restarts += 1
        self._unexplained += 1
        self._suspect(suspects, error)
        # A race between lanes, or a fault in wide batches, comes back with every load, and blames no row.
        if self.replica.lanes > 1 or (self._unexplained >= _MOST_UNEXPLAINED and self.replica.slots > 1):
            self.replica, self._unexplained = self._plan.narrowed(self.replica), 0

    def _suspect(self, rows: Rows, error: ChildGoneError) -> None:
        """Run the rows again in smaller groups. Every new child first proves itself on a good request."""
        if len(rows) == 1 and self._isolating:
            row = rows[0][0]
            self._crashes_alone[row] += 1
            if self._crashes_alone[row] == 2:
                self._answers.append(Answer(row, error=f"llama.cpp {error} on this row alone, twice"))
                self._unexplained = 0
                return
        size = max(1, -(-len(rows) // _SUSPECT_GROUPS))
        groups = [_Group(list(group), suspect=True) for group in batched(rows, size, strict=False)]
        self._backlog.extendleft(reversed(groups))

    def _machine_fault(self, error: ChildGoneError) -> WorkerError:
        if error.signal_number == signal.SIGKILL:
            return WorkerError(
                "llama.cpp was killed each time it loaded, as happens when the host runs out of memory. "
                "Raise the job's memory (cluster.sbatch.mem), or lower slots",
                "out_of_memory",
                repeats=True,
            )
        return WorkerError(
            f"llama.cpp {error} with no row at all, {_MOST_FAILED_STARTS} times: the fault is this machine's "
            f"or this build's. See {self.options.llama_log}",
            "machine_fault",
        )
