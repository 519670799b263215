"""Hub files arrive under `models_dir`: whole and checked, or not at all.

`hf_hub_download` starts a large file from zero after an interruption, so GGUFs are fetched here.
"""

import hashlib
import os
import shutil
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path

import httpx2
import xxhash
from huggingface_hub import constants, snapshot_download
from huggingface_hub.errors import HfHubHTTPError
from huggingface_hub.utils.tqdm import disable_progress_bars
lazy from rich import progress
lazy from rich.console import Console

from jobs.errors import JobError, UsageError
from jobs.models.drafts import draft_of
from jobs.models.hashes import record_hash
from jobs.models.hub import HubFile, download_size, explained, list_shards, stream
from jobs.models.reference import Conversion, Reference
from jobs.models.transfer import Meter, in_units
lazy from jobs.models.convert import convert

# Waits before each further try of a connection that brought no new byte.
RETRY_SECONDS = (0.0, 1.0, 4.0, 15.0)
# Sites behind a mirror set timeouts of years, and httpcore2 overflows on any above 24 days.
_LONGEST_TIMEOUT_SECONDS = 86_400
_SOURCES = [
    "config.json",
    "preprocessor_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "model.safetensors",
    "[12]_*/config.json",
]


def download(reference: Reference, models_dir: Path) -> Path:
    folder, shards = reference.folder(models_dir), list_shards(reference)
    wanted = [shard for shard in shards if not (folder / shard.name).exists()]
    have = sum(path.stat().st_size for shard in wanted if (path := _partial(shard, folder)).exists())
    total = sum(shard.size for shard in wanted)
    _check_room(folder, total - have, reference)
    print(f"Downloading {reference} ({in_units(total)}) to {folder}", file=sys.stderr)
    with explained(reference), _progress(total, have) as advance:
        for shard in wanted:
            _download_file(shard, folder, advance)
    return folder / (reference.file or shards[0].name)


def download_and_convert(reference: Reference, conversion: Conversion, models_dir: Path) -> Path:
    target = reference.converted(models_dir, conversion)
    # At most as much again for the GGUF, since the weights have 16 bits or more.
    _check_room(target.parent, 2 * download_size(reference), reference)
    print(f"Downloading {reference} and converting it to {target}", file=sys.stderr)
    constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, _LONGEST_TIMEOUT_SECONDS)
    constants.HF_HUB_DOWNLOAD_TIMEOUT = min(constants.HF_HUB_DOWNLOAD_TIMEOUT, _LONGEST_TIMEOUT_SECONDS)
    with explained(reference), nullcontext() if sys.stderr.isatty() else disable_progress_bars():
        source = snapshot_download(reference.repository, revision=reference.revision, allow_patterns=_SOURCES)
    with draft_of(target) as draft:
        convert(Path(source), draft, reference.repository.partition("/")[2], conversion)
    return target


def _check_room(folder: Path, needed: int, reference: Reference) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UsageError(
            f"Cannot make {folder}: {error.strerror}. Choose another models_dir=FOLDER."
        ) from error
    if (free := shutil.disk_usage(folder).free) < needed:
        raise UsageError(
            f"{reference} needs {in_units(needed)} more, but {folder} has {in_units(free)} free. "
            "Make room, or choose another models_dir=FOLDER."
        )


def _partial(file: HubFile, folder: Path) -> Path:
    """Named after the version, so that two versions of a file are never joined."""
    target = folder / file.name
    return target.with_name(f".{target.name}.{xxhash.xxh64_hexdigest(file.etag.encode())}.part")


def _download_file(file: HubFile, folder: Path, advance: Callable[[int], None]) -> None:
    target, partial = folder / file.name, _partial(file, folder)
    if target.exists():
        return
    target.parent.mkdir(parents=True, exist_ok=True)
    # No lock and no appending: processes that meet here write the same bytes at the same offsets.
    with os.fdopen(os.open(partial, os.O_RDWR | os.O_CREAT, 0o666), "r+b") as output:
        digest = hashlib.file_digest(output, "sha256")
        for block in _blocks(file, output.tell()):
            output.write(block)
            digest.update(block)
            advance(len(block))
        output.flush()
        os.fsync(output.fileno())
        ours = os.fstat(output.fileno())
    if file.sha256 and digest.hexdigest() != file.sha256:
        partial.unlink(missing_ok=True)
        raise JobError(
            f"{file.name} arrived damaged: its SHA-256 is not the hub's. Run the same command again."
        )
    with suppress(FileNotFoundError):
        # Another process may have finished this file, and a third begun it anew.
        if os.path.samestat(ours, partial.stat()):
            partial.replace(target)
    record_hash(target, digest.hexdigest())


def _blocks(file: HubFile, position: int) -> Iterator[bytes]:
    failures = 0
    while position < file.size:
        failure: Exception = httpx2.ReadError("the connection ended early")
        try:
            for block in stream(file, position, file.size):
                if block:
                    position, failures = position + len(block), 0
                    yield block
        except httpx2.TransportError as error:
            failure = error
        except HfHubHTTPError as error:
            if error.response.status_code < 429:
                raise
            failure = error
        if position < file.size:
            if failures == len(RETRY_SECONDS):
                raise failure
            time.sleep(RETRY_SECONDS[failures])
            failures += 1


@contextmanager
def _progress(total: int, have: int) -> Iterator[Callable[[int], None]]:
    if not sys.stderr.isatty():
        meter = Meter(total, have, lambda line: print(line, file=sys.stderr, flush=True))
        yield meter.advance
        return
    columns = (
        progress.BarColumn(),
        progress.DownloadColumn(binary_units=True),
        progress.TransferSpeedColumn(),
        progress.TimeRemainingColumn(),
    )
    with progress.Progress(*columns, console=Console(stderr=True)) as bar:
        task = bar.add_task("", total=total, completed=have)
        yield lambda count: bar.advance(task, count)
