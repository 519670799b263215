"""What the host spends on each generated token: a real run, less a bare replay of its batches.

    python -m scripts.stand_in thin thin.gguf
    python -m scripts.benchmark_host thin.gguf

The run counts from its first row to its last, so tokenising, sampling and saving are all the host's time.
The replay has no sampler, and counts only its time inside llama_decode. The two take turns, with the run's
processes suspended meanwhile, because a machine's drift would drown their difference.
"""

import argparse
import os
import pickle
import signal
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, suppress
from multiprocessing.connection import Connection, Listener
from pathlib import Path
from threading import Thread
from typing import Any

from jobs.llama.context import Context
from jobs.llama.loading import load
from jobs.models.files import ModelFiles
from scripts import workloads
from scripts.benchmark import spread
from scripts.contenders import run_jobs

SLOTS = 128
# Python runs this as the engine's process starts. It writes down the plan and every call on the cache, and
# gives the replay a turn each second. Shorter turns would slow the run, whose threads are slow to settle.
RECORDER = """
import os, pathlib, pickle, sys, time
if "jobs.engine.child" in sys.orig_argv:
    from multiprocessing.connection import Client
    from jobs.llama import context, loading
    folder = pathlib.Path(__file__).parent
    calls, replay, resumed = (folder / "calls").open("wb"), Client(f"{folder}/socket"), 0
    def record(owner, name, kept):
        original = getattr(owner, name)
        def recorded(first, *arguments):
            global resumed
            pickle.dump((name, arguments[:kept]), calls)
            if name == "decode":
                calls.flush()
                if time.monotonic() > resumed + 1:
                    replay.send([os.getppid(), os.getpid()])
                    replay.recv()
                    resumed = time.monotonic()
            return original(first, *arguments)
        setattr(owner, name, recorded)
    record(loading, "load", 1)
    for name in "decode", "fork", "clear", "clear_all":
        record(context.Context, name, 2)
"""


def turns(run: Connection, held_seconds: list[float]) -> Iterator[None]:
    """Yields whenever the run is suspended, and once more when its engine has ended."""
    with suppress(EOFError):
        while pids := run.recv():
            started = time.monotonic()
            with ExitStack() as suspension:
                for pid in pids:
                    os.kill(pid, signal.SIGSTOP)
                    suspension.callback(os.kill, pid, signal.SIGCONT)
                yield
            held_seconds.append(time.monotonic() - started)
            run.send(None)
    yield


def replay(model: Path, listener: Listener, calls: Path) -> tuple[float, float]:
    """Its seconds inside llama_decode, and those for which it held up the run."""
    held_seconds: list[float] = []
    with listener, listener.accept() as run, calls.open("rb") as file, ExitStack() as owned:
        for _ in turns(run, held_seconds):
            while file.peek():
                name, arguments = pickle.load(file)
                if name == "load":
                    loaded = load(ModelFiles(model.stem, (str(model),)), *arguments)
                    context = Context(owned.enter_context(closing(loaded)).contexts[0])
                else:
                    getattr(context, name)(*arguments)
    return context.evaluate_seconds, sum(held_seconds)


def microseconds(model: Path, bodies: list[dict[str, Any]]) -> list[float]:
    with tempfile.TemporaryDirectory() as name, Listener(f"{name}/socket") as listener:
        folder = Path(name)
        workloads.save(bodies, folder / "rows.jsonl")
        (folder / "sitecustomize.py").write_text(RECORDER)
        os.environ["PYTHONPATH"] = name
        replayed: list[float] = []
        # A daemon, since a run that fails early never calls.
        thread = Thread(
            target=lambda: replayed.extend(replay(model, listener, folder / "calls")), daemon=True
        )
        thread.start()
        _, _, [attempt] = run_jobs(
            f"model.path={model}", f"input={folder}/rows.jsonl", f"slots={SLOTS}", "replicas=1"
        )
        thread.join()
    bare, held = replayed
    run, inside = attempt["run_seconds"] - held, attempt["evaluate_seconds"]
    return [1e6 * seconds / attempt["completion_tokens"] for seconds in (run - bare, run - inside, bare)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--scale", type=float, default=8)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    write, extract = (workloads.make(name, options.seed, options.scale) for name in ("write", "extract"))
    prose = workloads.response_format({"summary": {"type": "string", "maxLength": 400}})
    summaries = [body | {"response_format": prose, "max_tokens": 512} for body in extract]
    cases = {
        "greedy": [body | {"temperature": 0} for body in write],
        "sampling": write,
        "sampling with top-k": [body | {"top_k": 40} for body in write],
        "log-probabilities": [body | {"temperature": 0, "logprobs": True} for body in write],
        "schema": extract,
        "schema of free text": summaries,
        "the same, sampled": [body | {"temperature": 0.8, "top_p": 0.95} for body in summaries],
    }
    # Each round has every case, so that a slow few minutes do not fall on one alone.
    rounds = [[microseconds(options.model, each) for each in cases.values()] for _ in range(options.rounds)]
    print("| µs per generated token | host | outside llama_decode | bare replay |\n|---|---|---|---|")
    for name, *figures in zip(cases, *rounds, strict=True):
        print(f"| {name} |", *(f"{spread(list(each), 0)} |" for each in zip(*figures, strict=True)))


if __name__ == "__main__":
    main()
