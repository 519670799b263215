"""How a run stands, as one row."""

from pathlib import Path

import msgspec
import xxhash

from jobs.attempt import LIVE_STATUSES, Attempt
from jobs.planning.plan import Plan
from jobs.reporting.point import PointRow, add_up, priced
from jobs.settings import Settings
from jobs.store.folder import RunFolder
lazy from jobs.cluster.state import RunState, read_states
lazy from jobs.planning.catalogue import describe_cards


def rows_of_runs(runs: list[RunFolder], ask_slurm: bool) -> list[PointRow]:
    """Only Slurm knows of a job that was killed, or that left the queue."""
    rows = [_row(run) for run in runs]
    if ask_slurm:
        for row, state in zip(rows, read_states(runs), strict=True):
            _correct(row, state)
    return rows


def settle(row: PointRow, attempts: list[Attempt]) -> None:
    """Give an unfinished run's row the status that these, its latest attempts, tell."""
    faults = [each for each in attempts if each.status not in (*LIVE_STATUSES, "done", "stopped")]
    statuses = {each.status for each in attempts}
    row.reason = None
    if statuses & set(LIVE_STATUSES) or not attempts:
        row.status = "queued" if statuses <= {"starting"} else "running"
    elif faults:
        fault = faults[-1]
        row.status = "does_not_fit" if fault.status == "does_not_fit" else "failed"
        row.fault, row.reason, row.log = fault.status, fault.reason or "Its process was killed.", fault.log
    else:
        row.status = "done" if statuses == {"done"} else "stopped"


def _row(run: RunFolder) -> PointRow:
    attempts, numbers = run.attempts(), run.submissions()
    content = run.submission(numbers[-1]) if numbers else run.record
    settings = msgspec.convert(content["settings"], Settings, str_keys=True)
    row = add_up(attempts) if attempts else PointRow("", model=run.record["model"]["files"]["name"])
    row.point, row.quantisation = run.path.name, run.record["model"]["quantisation"]
    row.input = Path(source["path"]).name if (source := run.record["source"]) else None
    task = run.record["identity"]["task"]
    row.task = f"{task['kind']}-{xxhash.xxh3_64_hexdigest(msgspec.json.encode(task))[:8]}" if source else None
    row.context = settings.context.tokens or (None if source else row.context)
    if not row.run_seconds and (plan := run.plan()):
        row.gpus = describe_cards(msgspec.convert(plan, Plan).devices)
    if not run.is_finished():
        settle(row, [each for each in attempts if each.submission in numbers[-1:]])
        if row.status == "done":
            row.status = "running"
        elif row.status == "queued" and (not numbers or run.is_stopped(numbers[-1])):
            row.status = "stopped"
    elif 0 < (progress := run.progress()).errors == progress.rows_done:
        row.status, row.reason = "failed", "Every row failed: see the `error` column of its results."
    else:
        row.status, row.reason = "done", None
    return priced(row, settings.cluster.prices, settings.cluster.currency)


def _correct(row: PointRow, state: RunState) -> None:
    if state.state == "queued" or (state.state == "running" and row.status == "stopped"):
        row.status = state.state
    elif state.state == "incomplete" and row.status in ("queued", "running", "stopped"):
        cause = state.failures[0].cause if state.failures and row.status != "stopped" else None
        row.status, row.reason = "failed" if cause else "stopped", cause
