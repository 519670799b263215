"""What the host spends on each generated token: a real run, less a bare replay of its batches.

    python -m scripts.stand_in thin thin.gguf
    python -m scripts.benchmark_host thin.gguf

The run counts from its first row to its last, so tokenising, sampling and saving are all the host's time.
The replay has no sampler, and counts only its time inside llama_decode. A machine that drifts between the
two spoils their difference, so the run's own time outside llama_decode stands beside it. That is steadier,
but misses what the host's other threads take from llama.cpp.
"""

import argparse
import os
import pickle
import tempfile
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

from jobs.llama.context import Context
from jobs.llama.loading import load
from jobs.models.files import ModelFiles
from scripts import workloads
from scripts.benchmark import spread
from scripts.contenders import run_jobs

SLOTS = 128
# Python runs this as the engine's process starts. It writes down the plan, and every call on the cache.
RECORDER = """
import pathlib, pickle, sys
if "jobs.engine.child" in sys.orig_argv:
    from jobs.llama import context, loading
    calls = pathlib.Path(__file__).with_name("calls").open("wb")
    def record(owner, name, kept):
        original = getattr(owner, name)
        def recorded(first, *arguments):
            pickle.dump((name, arguments[:kept]), calls)
            if name == "decode":
                calls.flush()
            return original(first, *arguments)
        setattr(owner, name, recorded)
    record(loading, "load", 1)
    for name in "decode", "fork", "clear", "clear_all":
        record(context.Context, name, 2)
"""


def replay(model: Path, calls: Path) -> float:
    with calls.open("rb") as file:
        _, [replica] = pickle.load(file)
        with closing(load(ModelFiles(model.stem, (str(model),)), replica)) as loaded:
            context = Context(loaded.contexts[0])
            with suppress(EOFError):
                while True:
                    name, arguments = pickle.load(file)
                    getattr(context, name)(*arguments)
            return context.evaluate_seconds


def microseconds(model: Path, bodies: list[dict[str, Any]]) -> list[float]:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        workloads.save(bodies, folder / "rows.jsonl")
        (folder / "sitecustomize.py").write_text(RECORDER)
        os.environ["PYTHONPATH"] = name
        _, _, [attempt] = run_jobs(
            f"model.path={model}", f"input={folder}/rows.jsonl", f"slots={SLOTS}", "replicas=1"
        )
        bare = replay(model, folder / "calls")
    run, inside = attempt["run_seconds"], attempt["evaluate_seconds"]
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
    print("| µs per generated token | host | outside llama_decode | bare replay |\n|---|---|---|---|")
    for name, bodies in cases.items():
        rounds = [microseconds(options.model, bodies) for _ in range(options.rounds)]
        print(
            f"| {name} |", *(f"{spread(list(each), 0)} |" for each in zip(*rounds, strict=True)), flush=True
        )


if __name__ == "__main__":
    main()
