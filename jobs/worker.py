"""One replica's life in a run: load, answer rows until none is left, and account for it."""

import threading
import time
from collections.abc import Callable
from contextlib import suppress

from jobs.answer import Answer
from jobs.attempt import Attempt, DeviceUse
from jobs.engine.messages import Counts
from jobs.engine.supervisor import Engine
from jobs.errors import JobError, WorkerError
from jobs.hardware.monitor import Monitor
from jobs.neighbours import Neighbours
from jobs.pace import StepFit
from jobs.store.folder import RunFolder

# Each report costs the metadata server a few operations.
_REPORT_SECONDS = 30.0
_ROW_COUNTS = ("rows", "error_rows", "prompt_tokens", "cached_tokens", "completion_tokens")


class Worker:
    """The store's answerer: an engine, watched and counted."""

    def __init__(
        self, run: RunFolder, attempt: Attempt, engine: Engine, monitor: Monitor, keeps_loaded: bool
    ) -> None:
        self.attempt = attempt
        self.engine = engine
        self._run = run
        self._monitor = monitor
        self._keeps_loaded = keeps_loaded
        self._neighbours = Neighbours()
        self._fit = StepFit()
        self._idle_joules = 0.0
        self._reported = 0.0
        self._polled = time.monotonic()

    def work(
        self, task: Callable[[Worker], bool], stop: threading.Event, log: Callable[[str], None]
    ) -> WorkerError | None:
        """`task` feeds this worker, and says whether it came to its end."""
        fault = None
        try:
            self._report("loading")
            finished = task(self)
        except JobError as error:
            fault = as_fault(error)
            self.attempt.reason = str(fault)
            log(f"Worker {self.attempt.attempt} failed: {fault}")
        self.close()
        # The fault may be a full disk, which must not hide behind a second one.
        with suppress(WorkerError):
            self._report(fault.status if fault else "stopped" if stop.is_set() and not finished else "done")
        return fault

    @property
    def pending(self) -> int:
        return self.engine.pending

    @property
    def appetite(self) -> int:
        return self.engine.appetite

    def submit(self, rows: list[tuple[int, bytes]]) -> None:
        if not self.pending:
            self._polled = time.monotonic()
        self.engine.submit(rows)

    def poll(self, timeout_seconds: float) -> list[Answer]:
        self._monitor.check()
        was_ready = self.engine.ready
        answers = self._counted(self.engine.poll(timeout_seconds))
        earlier, self._polled = self._polled, time.monotonic()
        if was_ready:
            self.attempt.run_seconds += self._polled - earlier
        elif self.engine.ready and not self.attempt.run_seconds:
            self._monitor.restart_means()
        status = "running" if self.engine.ready else "loading"
        if status != self.attempt.status or self._polled - self._reported > _REPORT_SECONDS:
            self._report(status)
        return answers

    def flush(self) -> list[Answer]:
        return self._counted(self.engine.flush())

    def close(self) -> None:
        if not self._keeps_loaded:
            self.engine.close()

    def forget(self) -> None:
        """What was done so far was a warm-up, and counts as loading."""
        self.engine.load_seconds += self.attempt.run_seconds
        self.engine.counts, self.attempt.run_seconds = Counts(), 0.0
        for name in _ROW_COUNTS:
            setattr(self.attempt, name, 0)
        self._counted([])
        self._fit = StepFit()
        self._report(self.attempt.status)

    def _counted(self, answers: list[Answer]) -> list[Answer]:
        attempt, counts = self.attempt, self.engine.counts
        if (steps := counts.generation_steps - attempt.generation_steps) > 0:
            tokens = counts.generated_tokens - attempt.generated_tokens
            self._fit.add(tokens / steps, tokens, counts.generation_seconds - attempt.generation_seconds)
        for answer in answers:
            attempt.rows += 1
            attempt.error_rows += answer.error is not None
            attempt.prompt_tokens += answer.prompt_tokens
            attempt.cached_tokens += answer.cached_tokens
            attempt.completion_tokens += answer.completion_tokens
        for name in counts.__struct_fields__:
            setattr(attempt, name, getattr(counts, name))
        return answers

    def _report(self, status: str) -> None:
        attempt, engine, replica = self.attempt, self.engine, self.engine.replica
        attempt.status = status
        attempt.split = [share.layers for share in replica.devices]
        attempt.context, attempt.lanes = replica.context, replica.lanes
        attempt.slots = 1 if engine.options.reproducible else replica.total_slots
        attempt.cache_tokens, attempt.kv_type = replica.total_cache_tokens, replica.kv_type
        attempt.threads = replica.threads
        attempt.load_seconds, attempt.restarts = engine.load_seconds, engine.restarts
        attempt.devices, attempt.host = self._monitor.uses(engine.allocation, replica), _host_use(engine)
        attempt.driver, attempt.node_shared = self._monitor.driver, self._neighbours.share_node()
        if joules := [use.energy_joules for use in attempt.devices if use.energy_joules is not None]:
            attempt.energy_joules = sum(joules)
            if not attempt.run_seconds:
                self._idle_joules = attempt.energy_joules
            attempt.run_energy_joules = attempt.energy_joules - self._idle_joules
        if attempt.prompt_seconds:
            attempt.prompt_tokens_per_second = attempt.evaluated_prompt_tokens / attempt.prompt_seconds
        if attempt.generation_seconds:
            attempt.generated_tokens_per_second = attempt.generated_tokens / attempt.generation_seconds
        attempt.step_seconds = self._fit.step_seconds
        self._reported = time.monotonic()
        self._run.save_attempt(attempt)


def as_fault(error: JobError) -> WorkerError:
    """Any other error that we can explain is about the call, and would come again."""
    return error if isinstance(error, WorkerError) else WorkerError(str(error), repeats=True)


def _host_use(engine: Engine) -> DeviceUse | None:
    planned, actual = engine.replica.host, engine.allocation.host if engine.allocation else None
    if planned is None:
        return None
    return DeviceUse(
        card="cpu",
        layers=planned.layers,
        free_bytes=planned.free_bytes,
        planned_weights_bytes=planned.weights_bytes,
        planned_kv_bytes=planned.kv_bytes,
        planned_compute_bytes=planned.compute_bytes,
        actual_weights_bytes=actual.weights_bytes if actual else None,
        actual_kv_bytes=actual.kv_bytes if actual else None,
        actual_compute_bytes=actual.compute_bytes if actual else None,
    )
