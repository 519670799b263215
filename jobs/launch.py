"""Starts what a command asks for: on this machine, or as Slurm jobs."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

lazy import msgspec

from jobs.cluster.signals import stop_on_signals
from jobs.cluster.where import allocation, uses_slurm
from jobs.demand import measure_demand
from jobs.errors import JobError
from jobs.estimating.history import remember
from jobs.intent import Intent
from jobs.planning.catalogue import names_cards
from jobs.planning.plan import Plan
from jobs.planning.replica import Demand
from jobs.settings import Settings
from jobs.store.folder import RunFolder
from jobs.submission import Submission
lazy from jobs import node, status
lazy from jobs.cluster import arrays, submit, tidying
lazy from jobs.cluster.commands import SlurmError
lazy from jobs.estimating.limit import with_time_limit
lazy from jobs.planning.node import check_build
lazy from jobs.planning.planner import devices_to_plan_on, make_plan


def start(settings: Settings) -> Path:
    """Returns the run's folder when the run has finished or, on Slurm without `wait`, is queued."""
    return launch(Intent.of(settings)).path


def launch(intent: Intent) -> RunFolder:
    settings = intent.settings
    run = intent.open_folder() if intent.exists else None
    if run and is_complete(run, settings):
        return run
    if uses_slurm(settings):
        return _submit(intent, measure_demand(settings, intent.files, intent.source))
    with ThreadPoolExecutor() as pool:
        # CUDA starts slowly, so rows are sampled meanwhile. The built-in workload asks CUDA itself.
        finding = pool.submit(devices_to_plan_on, settings) if intent.source else None
        demand = measure_demand(settings, intent.files, intent.source)
    plan = make_plan(settings, intent.files, demand, finding.result() if finding else None)
    return _work_here(intent, plan, run)


def is_complete(run: RunFolder, settings: Settings) -> bool:
    return run.is_finished() and not run.lacks_round(settings)


def dry_run(intent: Intent) -> str:
    """The sbatch scripts that a run would submit."""
    demand = measure_demand(intent.settings, intent.files, intent.source)
    return submit.dry_run(_timed(intent, choose(intent, demand)))


def choose(intent: Intent, demand: Demand) -> arrays.Choice:
    paths = intent.source.path if intent.source else None, intent.settings.task.image_dir
    inputs = [Path(path) for path in paths if path]
    return arrays.choose_arrays(intent.settings, intent.files, demand, intent.path, inputs)


def open_round(intent: Intent, plan: Plan, choice: arrays.Choice | None = None) -> RunFolder:
    """Without a `choice`, the run is for this machine, or for the allocation that it is part of."""
    workers, here = intent.settings.workers, allocation()
    workers = workers * len(choice.arrays) if choice else max(workers, here.team_size if here else 1)
    run = intent.open_folder()
    # Chunks are cut for this many takers.
    run.request_round(replace(intent.settings, workers=workers, replicas=len(plan.replicas)), intent.source)
    run.save_plan(plan)
    remember(run)
    return run


def runnable_here(settings: Settings, plan: Plan) -> Plan:
    plan.require_fit()
    # Named cards are planned from the catalogue, with no look at this machine.
    if names_cards(settings.gpus):
        check_build(settings)
    return plan


def _timed(intent: Intent, choice: arrays.Choice) -> arrays.Choice:
    timed = [replace(each, order=with_time_limit(each.order, [(intent, each)])) for each in choice.arrays]
    return replace(choice, arrays=timed)


def _submit(intent: Intent, demand: Demand) -> RunFolder:
    choice = _timed(intent, choose(intent, demand))
    run = open_round(intent, choice.arrays[0].plan, choice)
    content = Submission(intent.settings, intent.files, demand, time.time())
    print(submit.submit(run, msgspec.structs.asdict(content), choice), flush=True)
    if intent.settings.wait:
        status.follow([run])
        _require_finished(run)
    return run


def _work_here(intent: Intent, plan: Plan, earlier: RunFolder | None) -> RunFolder:
    here = allocation()
    if not plan.fits and earlier and earlier.attempts_alive_here():
        # The run's own workers hold the devices, so joining it means waiting for them.
        status.follow([earlier])
        return _require_finished(earlier)
    run = open_round(intent, runnable_here(intent.settings, plan))
    number = run.add_submission(Submission(intent.settings, intent.files, plan.demand, time.time()))
    with stop_on_signals() as stop:
        outcome = node.serve(run.path, number, stop, here.job_id if here else None)
    if outcome.error and not outcome.finished:
        raise outcome.error
    _require_finished(run)
    with suppress(SlurmError):
        tidying.cancel_pending(run)
    return run


def _require_finished(run: RunFolder) -> RunFolder:
    done, total, _, finished = run.progress()
    if not finished:
        saved = f"{done:,} of {total:,} rows" if total else f"{done:,} rows"
        raise JobError(f"The run stopped with {saved} saved in {run.path}. The same command resumes it.")
    return run
