"""A plan's time and GPU-hours, from the best evidence that there is."""

from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Literal

import msgspec
from msgspec import Struct

from jobs.attempt import Attempt
from jobs.errors import UsageError
from jobs.estimating.history import earlier_runs
from jobs.estimating.size import Size, measure_size
from jobs.estimating.speed import catalogue_speed, measured_speed
from jobs.inputs.source import Source, open_source
from jobs.inputs.task import resolve_task
from jobs.models.files import ModelFiles
from jobs.models.fingerprint import fingerprint
from jobs.models.header import read_header
from jobs.planning.plan import Plan
from jobs.planning.replica import Replica
from jobs.settings import Settings
from jobs.store.folder import RunFolder
from jobs.summary import nearby

# Slots are refilled in waves, so a few stand empty.
_SLOTS_IN_USE = 15 / 16
# To copy and load a model that was never measured.
_START_BYTES_PER_SECOND = 500e6


class Estimate(Struct, frozen=True):
    # From the start of the jobs to their end, with all workers running. The queue is not included.
    seconds: float
    # Of those, staging and loading.
    start_seconds: float
    gpu_hours: float
    rows: int
    # To evaluate, which leaves out shared prefixes, and to generate.
    prompt_tokens: int
    output_tokens: int
    # trial: a run of this task on this input. earlier_run: only the speed was measured.
    basis: Literal["trial", "earlier_run", "catalogue"]
    run: str | None
    text: str


@dataclass(frozen=True)
class _Work:
    prompt_tokens: float
    output_tokens: float
    # Generation steps that run while the batch drains, beyond those of full batches.
    tail_steps: float = 0.0
    # Time outside the engine's batches.
    other_seconds: float = 0.0


@dataclass(frozen=True)
class _Evidence:
    run: RunFolder
    # For each of the plan's replicas, the attempts that ran on the same devices.
    attempts: list[list[Attempt]]


def estimate(settings: Settings, files: ModelFiles, plan: Plan) -> Estimate:
    """For settings with an input, and a plan that fits."""
    settings = replace(settings, task=resolve_task(settings.task))
    source = open_source(settings)
    evidence, size = _evidence(files, plan), measure_size(source, settings)
    trial, work = _from_trial(evidence, source, settings, size, plan) or (None, _at_most(size, plan))
    if best := trial or next(iter(evidence), None):
        speeds = [measured_speed(attempts) for attempts in best.attempts]
        start = max(each.stage_seconds + each.load_seconds for each in best.attempts[0])
    else:
        header = read_header(files)
        speeds = [catalogue_speed(header, replica) for replica in plan.replicas]
        start = header.tensor_bytes / _START_BYTES_PER_SECOND

    runs_per_second = 0.0
    for speed, replica in zip(speeds, plan.replicas, strict=True):
        steps = work.output_tokens / (replica.slots * _SLOTS_IN_USE if replica.slots > 8 else replica.slots)
        alone = speed.seconds(work.prompt_tokens, work.output_tokens, steps) + work.other_seconds
        runs_per_second += settings.workers / max(alone, 1e-6)
    seconds = start + 1 / runs_per_second + work.tail_steps * speeds[0].step_seconds
    gpu_hours = seconds / 3600 * len(plan.devices) * settings.workers
    basis: Literal["trial", "earlier_run", "catalogue"] = (
        "trial" if trial else "earlier_run" if best else "catalogue"
    )
    counts = size.rows, round(work.prompt_tokens), round(work.output_tokens)
    result = Estimate(seconds, start, gpu_hours, *counts, basis, str(best.run.path) if best else None, "")
    return msgspec.structs.replace(result, text=_text(result, settings, best, work))


def is_measured(files: ModelFiles, plan: Plan) -> bool:
    return bool(_evidence(files, plan))


def _evidence(files: ModelFiles, plan: Plan) -> list[_Evidence]:
    """The runs of this model on these devices; first those whose rows were about as long, then the newest."""
    found = []
    for run in earlier_runs(fingerprint(files)):
        attempts = [each for each in run.attempts() if each.evaluated_prompt_tokens and each.rows]
        matching = [[each for each in attempts if _ran_on(each, replica)] for replica in plan.replicas]
        if all(matching):
            found.append(_Evidence(run, matching))

    def distance(evidence: _Evidence) -> int:
        attempt = evidence.attempts[0][0]
        return abs(
            (attempt.prompt_tokens // attempt.rows).bit_length() - plan.demand.mean_prompt_tokens.bit_length()
        )

    return sorted(found, key=distance)


def _ran_on(attempt: Attempt, replica: Replica) -> bool:
    if [use.card for use in attempt.devices] != [share.card for share in replica.devices]:
        return False
    return sum(attempt.split) == replica.gpu_layers if replica.devices else attempt.threads == replica.threads


def _from_trial(
    evidence: list[_Evidence], source: Source, settings: Settings, size: Size, plan: Plan
) -> tuple[_Evidence, _Work] | None:
    """Scales the largest finished run of this task on this input. A random sample beats the first rows."""
    task = msgspec.json.decode(msgspec.json.encode(settings.task))
    trials = [
        (each, each.run.settings())
        for each in evidence
        if (identity := each.run.record["identity"]).get("input") == source.fingerprint
        # Another seed draws another sample of the same work.
        and identity["task"] | {"seed": 0} == task | {"seed": 0}
        and each.run.is_finished()
    ]
    trials.sort(key=lambda trial: (trial[1].limit is not None, -trial[0].run.progress().rows_done))
    for trial, asked in trials:
        with suppress(UsageError):
            tried = measure_size(source, asked)
            return trial, _scaled(trial.run.attempts(), tried, size, plan.demand.common_tokens)
    return None


def _scaled(attempts: list[Attempt], tried: Size, size: Size, common_tokens: int) -> _Work:
    attempts = [each for each in attempts if each.rows]
    # A retry, or a worker that took over, answered some rows twice.
    once = tried.rows / sum(each.rows for each in attempts)
    own_tokens = sum(max(0, each.evaluated_prompt_tokens - common_tokens) for each in attempts) * once
    generated = sum(each.generated_tokens for each in attempts) * once
    waited = sum(
        max(0.0, each.run_seconds - each.prompt_seconds - each.generation_seconds) for each in attempts
    )
    return _Work(
        prompt_tokens=common_tokens + own_tokens * size.unshared_bytes / tried.unshared_bytes,
        output_tokens=generated * size.most_output_tokens / max(tried.most_output_tokens, 1),
        tail_steps=max(
            max(0, each.generation_steps - each.generated_tokens * (each.lanes or 1) / (each.slots or 1))
            for each in attempts
        ),
        other_seconds=waited,
    )


def _at_most(size: Size, plan: Plan) -> _Work:
    demand = plan.demand
    own_tokens = (demand.mean_prompt_tokens - demand.common_tokens) * size.rows
    return _Work(
        demand.common_tokens + own_tokens * size.unshared_bytes / size.prompt_bytes, size.most_output_tokens
    )


def _text(result: Estimate, settings: Settings, evidence: _Evidence | None, work: _Work) -> str:
    workers = f" with {settings.workers} workers" * (settings.workers > 1)
    hours = f", {result.gpu_hours:,.{2 if result.gpu_hours < 10 else 0}f} GPU-hours" * bool(result.gpu_hours)
    line = f"Estimate: {_duration(result.seconds)} for {result.rows:,} rows{workers}{hours}"
    if evidence and result.basis == "trial":
        tried = evidence.run.progress().rows_done
        return f"{line}, measured: from the trial of {tried:,} rows in {nearby(evidence.run.path)}."
    origin = (
        f"from the speed measured in {nearby(evidence.run.path)}"
        if evidence
        else "from the catalogue, and may be off by a factor of several"
    )
    longest = " It takes every answer to reach max_tokens." * bool(work.output_tokens)
    return f"{line}, {origin}.{longest}\nFor a better one, run a trial: add sample=200 to jobs.run."


def _duration(seconds: float) -> str:
    if seconds < 120:
        return f"{max(seconds, 1):.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:,.1f} h"
