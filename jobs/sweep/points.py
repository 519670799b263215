"""A command line's grid becomes points, each with its settings and a name in the sweep's folder."""

import re
import time
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import xxhash
from msgspec import json, to_builtins

from jobs.cluster.where import allocation
from jobs.config import compose_settings, expand_sweep
from jobs.errors import UsageError
from jobs.intent import RUNS
from jobs.planning.catalogue import describe_cards, named_devices
from jobs.settings import Settings
from jobs.sweep.folder import PointRecord, SweepFolder

# Changing one of these carries on with the same points, unless it is what is swept.
_NOT_A_POINT = (
    *("output", "models_dir", "cluster", "staging", "workers", "max_gpus", "hang_seconds"),
    *("limit", "sample", "retry", "wait", "dry_run", "format"),
)
_NOT_SWEPT = ("output", "cluster.mode", "wait", "dry_run", "preview", "retry")
_NAME_CHARACTERS = 120


@dataclass(frozen=True)
class Point:
    # With `output` set to its own run's folder.
    settings: Settings
    record: PointRecord


def read_points(overrides: list[str]) -> tuple[SweepFolder, list[Point]]:
    """Writes nothing. A mistake in any point's settings is raised now, before the others start."""
    grid = expand_sweep(overrides)
    axes = [place for place, values in enumerate(zip(*grid, strict=True)) if len(set(values)) > 1]
    by_key: dict[str, tuple[Settings, dict[str, str]]] = {}
    for words in grid:
        swept = {key: value for key, _, value in (words[place].partition("=") for place in axes)}
        if fixed := [key for key in _NOT_SWEPT if key in swept]:
            raise UsageError(f"{fixed[0]} cannot be swept: give it one value.")
        settings = compose_settings(words)
        if settings.preview:
            raise UsageError(
                "preview= shows the prompts of one run. Leave out -m, and give each key one value."
            )
        by_key.setdefault(_key(settings, swept), (settings, swept))
    if not by_key:
        raise UsageError("This sweep has no points: one of its ranges is empty.")

    output = next(iter(by_key.values()))[0].output
    sweep = SweepFolder(Path(output).expanduser() if output else _default_path(sorted(by_key)))
    sweep.refuse_foreign()
    names = {record.key: record.name for record in sweep.records()}
    points = []
    for position, (key, (settings, swept)) in enumerate(by_key.items()):
        name = names.get(key) or _name(swept, key)
        model = settings.model.name or Path(settings.model.path or "").name.removesuffix(".gguf")
        gpus = describe_cards(devices) if (devices := named_devices(settings.gpus)) else settings.gpus.name
        record = PointRecord(key, name, position, swept, model, gpus, settings.context.tokens)
        points.append(Point(replace(settings, output=str(sweep.path / name)), record))
    return sweep, points


def _key(settings: Settings, swept: dict[str, str]) -> str:
    defining = {key: value for key, value in asdict(settings).items() if key not in _NOT_A_POINT}
    also = {key: value for key, value in swept.items() if key.partition(".")[0] in _NOT_A_POINT}
    return xxhash.xxh3_64_hexdigest(json.encode(to_builtins([defining, also], str_keys=True), order="sorted"))


def _name(swept: dict[str, str], key: str) -> str:
    words = []
    for name, value in swept.items():
        value = (
            Path(value).stem if name.endswith(("file", "path", "input", "model")) and "/" in value else value
        )
        prefix = "" if name in ("model", "model.path", "gpus") else f"{name.rpartition('.')[2]}-"
        words.append(prefix + re.sub(r"[^\w.]+", "-", value, flags=re.ASCII).strip("-.")[:40])
    return "_".join([*filter(None, words)])[:_NAME_CHARACTERS] + "_" * bool(words) + key[:8]


def _default_path(keys: list[str]) -> Path:
    """The same command finds its folder again."""
    if (here := allocation()) and here.team:
        return RUNS / here.team
    ending = f"_sweep_{xxhash.xxh3_64_hexdigest(''.join(keys).encode())[:8]}"
    return max(RUNS.glob(f"*{ending}"), default=RUNS / f"{time.strftime('%Y-%m-%d_%H%M%S')}{ending}")
