"""One worker's attempt at a run: a row of throughput.parquet, and a live worker's report."""

from dataclasses import dataclass

from msgspec import Struct

from jobs.errors import WorkerError


class DeviceUse(Struct, omit_defaults=True):
    """One device of a replica: what was planned, what llama.cpp allocated, and what NVML saw."""

    card: str
    name: str | None = None
    uuid: str | None = None
    layers: int = 0
    free_bytes: int | None = None
    planned_weights_bytes: int | None = None
    planned_kv_bytes: int | None = None
    planned_compute_bytes: int | None = None
    actual_weights_bytes: int | None = None
    actual_kv_bytes: int | None = None
    actual_compute_bytes: int | None = None
    peak_used_bytes: int | None = None
    utilisation_percent: float | None = None
    power_watts: float | None = None
    power_limit_watts: float | None = None
    energy_joules: float | None = None
    throttled_percent: float | None = None


LIVE_STATUSES = ("starting", "staging", "loading", "running")


class Attempt(Struct, omit_defaults=True):
    attempt: str
    # While it lives: starting, staging, loading, running. Then: done, stopped, or a WorkerError's status.
    status: str = "starting"
    reason: str | None = None
    # Relative to the run folder.
    log: str | None = None

    model: str | None = None
    quantisation: str | None = None
    gpus: str | None = None
    # All the cards that its job holds, which is what a site bills.
    allocated_cards: list[str] = []
    split: list[int] = []
    context: int | None = None
    slots: int | None = None
    lanes: int | None = None
    cache_tokens: int | None = None
    kv_type: str | None = None
    threads: int | None = None
    devices: list[DeviceUse] = []
    host: DeviceUse | None = None
    driver: str | None = None

    node: str | None = None
    node_shared: bool | None = None
    submission: int | None = None
    job_id: str | None = None
    # Seconds since 1970, by the node's clock.
    started_at: float | None = None
    queue_seconds: float | None = None

    stage_seconds: float = 0.0
    stage_filesystem: str | None = None
    stage_bytes: int = 0
    stage_bytes_per_second: float | None = None
    stage_streams: int | None = None
    stage_cache_hit: bool | None = None
    load_seconds: float = 0.0
    run_seconds: float = 0.0
    restarts: int = 0

    rows: int = 0
    error_rows: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    completion_tokens: int = 0
    # Counted by the engine, batch by batch.
    evaluated_prompt_tokens: int = 0
    # Without the first token of each answer, which comes with its prompt.
    generated_tokens: int = 0
    prompt_seconds: float = 0.0
    generation_seconds: float = 0.0
    # The part of those two that was spent inside llama.cpp.
    evaluate_seconds: float = 0.0
    prompt_tokens_per_second: float | None = None
    generated_tokens_per_second: float | None = None
    # For estimates: a generation step takes this long, plus a time for each row in it.
    step_seconds: float | None = None
    generation_steps: int = 0
    # Of the GPUs: in all, and during `run_seconds`.
    energy_joules: float | None = None
    run_energy_joules: float | None = None

    # Only for the built-in benchmark.
    benchmark_prompt_tokens: int | None = None
    benchmark_output_tokens: int | None = None
    benchmark_shared_tokens: int | None = None
    repeats: int | None = None
    prompt_tokens_per_second_stdev: float | None = None
    generated_tokens_per_second_stdev: float | None = None

    versions: dict[str, str] = {}


@dataclass(frozen=True)
class Outcome:
    """How one job's time on a node ended."""

    # The run's results are published.
    finished: bool
    # The rows that this job answered.
    rows: int
    error: WorkerError | None = None
