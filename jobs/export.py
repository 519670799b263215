"""`python -m jobs.export RUN FILE` writes the rows that are finished so far."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

lazy import msgspec
lazy import pyarrow as pa

from jobs.command import execute
from jobs.errors import JobError, UsageError
lazy from jobs.inputs.body import CHAT, EMBEDDINGS
lazy from jobs.inputs.formats import parquet
lazy from jobs.inputs.snapshot import ENDPOINT_KEY
lazy from jobs.inputs.source import Source
lazy from jobs.results.columns import ADDED_KEY
lazy from jobs.results.merge import joined, write_parquet
lazy from jobs.results.openai_batch import BatchOutput
lazy from jobs.results.tables import records, write_csv, write_jsonl
lazy from jobs.store.folder import RunFolder

USAGE = """\
usage: python -m jobs.export RUN FILE [format=parquet|csv|tsv|jsonl|openai]

Writes the rows that are finished, in input order, also while the run goes on.

  python -m jobs.export runs/a so-far.parquet
  python -m jobs.export runs/a labels.csv                 safe to open in a spreadsheet
  python -m jobs.export runs/a out.jsonl                  OpenAI Batch output, if the input was such a batch
  python -m jobs.export runs/a out.jsonl format=openai    or format=jsonl, whatever the input was"""

FORMATS = ("parquet", "csv", "tsv", "jsonl", "openai")


def export(run: RunFolder, target: Path, form: str | None = None) -> int:
    """Returns the number of rows. An earlier export stays whole until the new one replaces it."""
    _check_target(run, target, form)
    with (
        tempfile.TemporaryDirectory(prefix=".export-", dir=target.parent) as scratch,
        finished_rows(run, Path(scratch)) as (schema, tables),
    ):
        rows = 0

        def counted() -> Iterator[pa.Table]:
            nonlocal rows
            for table in tables:
                rows += len(table)
                yield table

        draft = Path(scratch, "draft")
        # No more readable than the run.
        draft.touch(0o666 if run.path.stat().st_mode & 0o005 else 0o600)
        with draft.open("wb") as file:
            _write(file, form or _format_of(target, schema), run, schema, counted())
        draft.replace(target)
    return rows


@contextmanager
def finished_rows(run: RunFolder, scratch: Path) -> Iterator[tuple[pa.Schema, Iterator[pa.Table]]]:
    if run.is_finished() and run.results.exists():
        with parquet.opened(str(run.results)) as file:
            yield (
                file.schema_arrow,
                (*parquet.read_group(file, group) for group in range(file.num_row_groups)),
            )
    elif rounds := run.finished_answers(scratch):
        with joined(rounds, run.settings(), scratch) as results:
            yield results
    else:
        raise JobError(
            f"No row of {run.path} is finished yet. Follow it with: python -m jobs.status {run.path}"
        )


def _write(file: IO[bytes], form: str, run: RunFolder, schema: pa.Schema, tables: Iterator[pa.Table]) -> None:
    match form:
        case "parquet":
            write_parquet(file, schema, tables)
        case "csv" | "tsv":
            write_csv(file, schema.names, tables, "," if form == "csv" else "\t")
        case "jsonl":
            write_jsonl(file, records(tables))
        case "openai":
            # An input column named `samples` or `reasoning` is no answer.
            added = schema.metadata[ADDED_KEY].decode().split(",")
            names = [name for name in schema.names if name in added or name == "custom_id"]
            write_jsonl(
                file, map(_batch_output(run, schema).line, records(table.select(names) for table in tables))
            )


def _batch_output(run: RunFolder, schema: pa.Schema) -> BatchOutput:
    settings = run.settings()
    if settings.task.kind == "score":
        raise UsageError("OpenAI Batch output has no place for a log-likelihood. Use format=jsonl.")
    endpoint = (
        EMBEDDINGS if settings.task.kind == "embed" else schema.metadata.get(ENDPOINT_KEY, b"").decode()
    )
    model = settings.model.name or Path(settings.model.path or "model").name.removesuffix(".gguf")
    return BatchOutput(endpoint or CHAT, model, int((run.path / "run.json").stat().st_mtime))


def _format_of(target: Path, schema: pa.Schema) -> str:
    ending = target.suffix.lower().removeprefix(".")
    return "openai" if ending == "jsonl" and ENDPOINT_KEY in schema.metadata else ending


def _check_target(run: RunFolder, target: Path, form: str | None) -> None:
    if form is None and target.suffix.lower() not in (".parquet", ".csv", ".tsv", ".jsonl"):
        raise UsageError(f"End {target} in .parquet, .csv, .tsv or .jsonl, or add format=.")
    if form not in (None, *FORMATS):
        raise UsageError(f"format={form} is unknown. Choose from: {', '.join(FORMATS)}.")
    if not target.parent.is_dir() or not os.access(target.parent, os.W_OK):
        raise UsageError(f"{target.parent} is not a folder that you can write to.")
    if target.exists() and not target.is_file():
        raise UsageError(f"{target} is a folder or a device. Name a file.")
    source = msgspec.convert(run.source(), Source)
    inputs = (
        [Path(file.path) for file in source.list_files()]
        if target.exists() and Path(source.path).exists()
        else []
    )
    own = [run.results, run.throughput, run.path / "run.json", run.path / "plan.json"]
    if target.resolve() in (path.resolve() for path in own + inputs):
        raise UsageError(f"{target} is the run's input or one of its own files. Choose another name.")


def main(arguments: list[str]) -> int:
    if "--help" in arguments or "-h" in arguments:
        print(USAGE)
        return 0
    forms = [argument.removeprefix("format=") for argument in arguments if argument.startswith("format=")]
    paths = [Path(argument).expanduser() for argument in arguments if not argument.startswith("format=")]
    if len(paths) != 2:
        raise UsageError(f"Name a run and a file.\n{USAGE}")
    run = RunFolder.open(paths[0])
    finished = run.is_finished()
    rows = export(run, paths[1], forms[-1] if forms else None)
    print(
        f"Wrote {rows:,} row{'s' * (rows != 1)} to {paths[1]}."
        + ("" if finished else " The run is not finished.")
    )
    return 0


if __name__ == "__main__":
    execute(main)
