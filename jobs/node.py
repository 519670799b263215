"""One job's life on a node: stage the model while the rows are prepared, plan, and run the workers."""

import platform
import secrets
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import replace
from functools import partial
from operator import itemgetter
from pathlib import Path

import msgspec

from jobs import builtin
from jobs.attempt import Attempt, Outcome
from jobs.engine.messages import Wording
from jobs.engine.supervisor import EngineOptions
from jobs.errors import JobError, WorkerError
from jobs.hardware.monitor import Monitor
from jobs.models.files import ModelFiles
from jobs.models.fingerprint import fingerprint
from jobs.models.header import read_header
from jobs.planning.catalogue import describe_cards, named_devices
from jobs.planning.node import NodePlan, check_build
from jobs.planning.replica import Replica
from jobs.progress import Display
from jobs.residence import Residence
from jobs.staging.stage import stage
from jobs.store import seats, shift
from jobs.store.folder import RunFolder
from jobs.submission import Submission, versions
from jobs.sweep.folder import SweepFolder
from jobs.worker import Worker, as_fault
lazy from jobs.measurement import Measured, measure, publish
lazy from jobs.sweep.throughput import refresh

_CANCEL_POLL_SECONDS = 3.0


def serve(
    run: Path,
    submission: int,
    stop: threading.Event,
    job_id: str | None = None,
    residence: Residence | None = None,
) -> Outcome:
    """Work on a run until it is finished, `stop` is set, or no worker here can go on.

    In a `residence`, the model stays loaded for the next run.
    """
    return Turn(RunFolder.open(run), submission, job_id, residence).serve(stop)


class Turn:
    """One run's time on this node."""

    def __init__(self, run: RunFolder, number: int, job_id: str | None, residence: Residence | None) -> None:
        content = run.submission(number)
        self._run = run
        self._number = number
        self._submission = msgspec.convert(content, Submission, str_keys=True)
        self._settings = self._submission.settings
        self._stop = threading.Event()
        self._name = f"{number}-{secrets.token_hex(3)}"
        self._is_queued = bool(content.get("job"))
        self._is_shared = residence is not None
        self._residence = residence or Residence()
        self._is_benchmark = self._settings.input is None
        self._measured: Measured = []
        named = named_devices(self._settings.gpus)
        waited = self._residence.started_at - self._submission.submitted_at
        first = Attempt(
            f"{self._name}.0",
            log=f"logs/{self._name}.log",
            model=self._submission.files.name,
            quantisation=run.record["model"]["quantisation"],
            gpus=describe_cards(named) if named else self._settings.gpus.name,
            allocated_cards=[device.card for device in named],
            node=platform.node(),
            submission=number,
            job_id=job_id,
            started_at=time.time(),
            queue_seconds=max(0.0, waited) if self._is_queued else None,
            versions=versions(),
        )
        self._attempts = [first]
        self._display = Display(
            run, run.logs / f"{self._name}.log", self._attempts, in_job=job_id is not None
        )

    def announce(self) -> None:
        """Show the run as waiting for this process, which serves others first."""
        self._run.save_attempt(self._attempts[0])

    def withdraw(self) -> None:
        """For a run that was announced, in case its turn never came."""
        if self._attempts[0].status == "starting":
            self._attempts[0].status = "stopped"
            self._run.save_attempt(self._attempts[0])

    def is_cancelled(self) -> bool:
        return self._run.is_stopped(self._number)

    def serve(self, stop: threading.Event) -> Outcome:
        self._stop, self._attempts[0].started_at = stop, time.time()
        with self._display, self._obeying_cancel(), nullcontext() if self._is_shared else self._residence:
            try:
                fault = self._stage_and_work()
            except JobError as error:
                fault = None if self._stop.is_set() else as_fault(error)
                first = self._attempts[0]
                first.status, first.reason = (fault.status, str(fault)) if fault else ("stopped", None)
                self._display.log(f"Worker {first.attempt} {'failed: ' + str(fault) if fault else 'stopped'}")
                with suppress(WorkerError):
                    self._run.save_attempt(first)
            if fault:
                self._residence.vacate()
            try:
                self._run.write_throughput()
                if sweep := SweepFolder.find(self._run.path.parent):
                    refresh(sweep)
            except JobError as error:
                fault = fault or as_fault(error)
        return Outcome(self._run.is_finished(), sum(attempt.rows for attempt in self._attempts), fault)

    def _stage_and_work(self) -> WorkerError | None:
        residence, first = self._residence, self._attempts[0]
        demand = self._submission.demand
        if self._is_benchmark:
            demand = builtin.demand(self._settings, read_header(self._submission.files))
            context = replace(
                self._settings.context, tokens=self._settings.context.tokens or demand.longest_tokens
            )
            self._settings = replace(self._settings, context=context)
        residence.admit(self._settings, self._submission.files, demand, self._display.log)
        if not residence.loaded:
            check_build(self._settings)
        first.status = "staging"
        self._run.save_attempt(first)
        with self._preparing():
            if not residence.loaded:
                files = self._stage()
                # Not this run's own log: the plan may serve the next run too.
                plan = NodePlan(self._settings, files, demand, lambda text: residence.log(text))
                residence.loaded = files, plan
            files, plan = residence.loaded
            in_use = [share.card for replica in plan.replicas for share in replica.devices]
            first.allocated_cards = first.allocated_cards or in_use
            self._attempts += [
                msgspec.structs.replace(first, attempt=f"{self._name}.{replica.index}", stage_bytes=0)
                for replica in plan.replicas[1:]
            ]
            fault = self._work_on_all(files, plan)
        if self._is_benchmark and self._measured and not fault and not self._stop.is_set():
            publish(self._run, first.attempt, sorted(self._measured, key=itemgetter(0)), self._stop)
        return fault

    def _stage(self) -> ModelFiles:
        settings, first = self._settings, self._attempts[0]
        turn = partial(seats.turn, self._run, self._stop, settings.cluster.max_copying_nodes)
        staged = self._residence.staging.enter_context(
            stage(self._submission.files, settings.staging, self._stop, self._display.log, turn)
        )
        first.stage_seconds, first.stage_filesystem = staged.seconds, staged.filesystem
        first.stage_bytes, first.stage_bytes_per_second = staged.bytes, staged.bytes_per_second
        first.stage_streams, first.stage_cache_hit = staged.streams, staged.cache_hit
        if fingerprint(staged.files) != self._run.record["identity"]["model"]:
            message = f"{self._submission.files.shards[0]} has changed since this run began. Restore it."
            raise WorkerError(message, "bad_model", repeats=True)
        return staged.files

    def _work_on_all(self, files: ModelFiles, plan: NodePlan) -> WorkerError | None:
        with ThreadPoolExecutor(len(plan.replicas)) as pool:
            workers = [pool.submit(self._work, files, plan, replica) for replica in list(plan.replicas)]
            try:
                faults = [worker.result() for worker in workers]
            except BaseException:
                self._stop.set()
                raise
        return next(filter(None, faults), None)

    def _work(self, files: ModelFiles, plan: NodePlan, replica: Replica) -> WorkerError | None:
        attempt, settings, log = self._attempts[replica.index], self._settings, self._display.log
        attempt.gpus = describe_cards(replica.devices)
        with Monitor(replica) as monitor:
            options = EngineOptions(
                wording=msgspec.convert(self._run.record["wording"], Wording),
                growth_limit=None
                if settings.context.tokens
                else self._run.record["model"]["trained_context"],
                reproducible=settings.reproducible,
                hang_seconds=settings.hang_seconds,
                llama_log=self._run.logs / f"{attempt.attempt}.llama.log",
                log=log,
                check_devices=partial(monitor.check, now=True),
            )
            engine = self._residence.engine(files, replica, plan, options)
            task = partial(self._measure, files) if self._is_benchmark else self._answer
            return Worker(self._run, attempt, engine, monitor, self._is_shared).work(task, self._stop, log)

    def _answer(self, worker: Worker) -> bool:
        return shift.work(self._run, worker.attempt.attempt, worker, self._stop, self._is_queued)

    def _measure(self, files: ModelFiles, worker: Worker) -> bool:
        repeats = self._settings.benchmark.repeats
        workload = builtin.workload(self._submission.settings, read_header(files))
        measured = measure(worker, workload, repeats, self._stop, self._display.log)
        self._measured += measured
        return bool(measured)

    @contextmanager
    def _preparing(self) -> Iterator[None]:
        """Prepare the rows in the background. If that fails, a worker tries again and reports why."""
        enough = threading.Event()
        with ThreadPoolExecutor(1) as pool:
            if not self._is_benchmark:
                pool.submit(shift.ensure_prepared, self._run, self._attempts[0].attempt, enough)
            try:
                yield
            finally:
                enough.set()

    @contextmanager
    def _obeying_cancel(self) -> Iterator[None]:
        over = threading.Event()

        def watch() -> None:
            while not over.wait(_CANCEL_POLL_SECONDS * (5 if self._is_queued else 1)):
                with suppress(OSError):
                    if self.is_cancelled():
                        self._stop.set()

        threading.Thread(target=watch, daemon=True).start()
        try:
            yield
        finally:
            over.set()
