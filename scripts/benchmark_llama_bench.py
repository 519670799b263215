"""The built-in benchmark at one slot, beside llama-bench from the same llama.cpp source.

usage: python -m scripts.benchmark_llama_bench MODEL.gguf [--threads 2] [--rounds 5]

llama-bench must be on PATH. The two take turns, so that a machine's drift reaches both alike.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median

import pyarrow.parquet as pq

from jobs.store.folder import RunFolder
from scripts.contenders import llama_environment

REPEATS = 3
TOLERANCE = 0.1


def ours(options: argparse.Namespace) -> tuple[float, float, bool]:
    """Both rates, and whether the plan chose BLAS."""
    with tempfile.TemporaryDirectory() as folder:
        settings = {
            "model.path": options.model,
            "output": folder,
            "cluster": "local",
            "slots": 1,
            "replicas": 1,
            "threads": options.threads,
            "benchmark.prompt_tokens": options.prompt,
            "benchmark.output_tokens": options.output,
            "benchmark.repeats": REPEATS,
        }
        overrides = [f"{key}={value}" for key, value in settings.items()]
        subprocess.run([sys.executable, "-m", "jobs.run", *overrides], check=True, capture_output=True)
        [row] = pq.read_table(Path(folder, "throughput.parquet")).to_pylist()
        [replica] = RunFolder.open(Path(folder)).plan()["replicas"]
    return row["prompt_tokens_per_second"], row["generated_tokens_per_second"], replica["blas"]


def theirs(options: argparse.Namespace, with_blas: bool) -> tuple[float, float]:
    def rate(prompt: int, output: int, depth: int) -> float:
        flags = {"-m": options.model, "-t": options.threads, "-p": prompt, "-n": output, "-d": depth}
        flags |= {"-fa": "on", "-r": REPEATS, "-o": "json"}
        command = ["llama-bench", *(str(word) for flag in flags.items() for word in flag)]
        [test] = json.loads(
            subprocess.run(command, check=True, capture_output=True, env=llama_environment(with_blas)).stdout
        )
        return float(test["avg_ts"])

    # We generate after the prompt, so llama-bench must too.
    return rate(options.prompt, 0, 0), rate(0, options.output, options.prompt)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    for name, default in ("threads", 2), ("prompt", 512), ("output", 128), ("rounds", 5):
        parser.add_argument(f"--{name}", type=int, default=default)
    options = parser.parse_args()
    rounds = []
    for _ in range(options.rounds):
        prompt_rate, generation_rate, with_blas = ours(options)
        rounds.append(((prompt_rate, generation_rate), theirs(options, with_blas)))
    ratios = []
    print(f"{'tokens/s':12}{'gguf-jobs':>12}{'llama-bench':>13}{'ratio':>8}   each round")
    for place, name in enumerate(("prompt", "generation")):
        our, their = (median(each[side][place] for each in rounds) for side in (0, 1))
        ratios.append(our / their)
        each_round = " ".join(f"{a[place] / b[place]:.2f}" for a, b in rounds)
        print(f"{name:12}{our:12.1f}{their:13.1f}{ratios[-1]:8.2f}   {each_round}")
    return int(any(abs(ratio - 1) > TOLERANCE for ratio in ratios))


if __name__ == "__main__":
    sys.exit(main())
