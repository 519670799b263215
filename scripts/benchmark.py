"""gguf-jobs with its defaults, beside its peers on the same GGUF, rows and cores.

    python -m scripts.benchmark                           beside llama-server, on SmolLM2-135M
    python -m scripts.benchmark --search                  find the server's best settings first
    python -m scripts.benchmark --peers sorted ollama loop --model my.gguf

llama-server, and ollama if asked for, must be on PATH. `sorted` is the server with the rows sorted for it,
and `reproducible` is us with reproducible=true. Contenders take turns, so that a machine's drift reaches
them alike. The output is Markdown.
"""

import argparse
import json
import math
import sys
import tempfile
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from itertools import pairwise
from pathlib import Path
from statistics import geometric_mean, median

from jobs.config import compose_settings
from jobs.demand import prompts_of
from jobs.engine.scheduler import common_length
from jobs.llama import blas
from jobs.models.files import ModelFiles
from jobs.models.locate import obtain
from jobs.planning.discovery import local_devices
from jobs.request import Request
from jobs.settings import Settings
from scripts import contenders, workloads
from scripts.contenders import Job, Outcome, ServerSettings

UNTUNED: dict[str, Callable[[Job], Outcome]] = {
    "ollama": contenders.ollama,
    "loop": contenders.loop,
    "reproducible": lambda job: contenders.ours(job, "reproducible=true"),
}
PEERS = ("server", "sorted", *UNTUNED)
# The server's settings, unless --search improves on them. They suited SmolLM2-135M on two Zen 3 cores.
BEST_KNOWN = {
    "label": ServerSettings(1, prompt_cache=False),
    "docqa": ServerSettings(8),
    "extract": ServerSettings(128, unified=True, prompt_cache=False, backend_sampling=True, blas=True),
    "write": ServerSettings(32, unified=True),
}
BEST_KNOWN_ON_GPU = {
    "label": ServerSettings(16, prompt_cache=False, batch_tokens=2048),
    "docqa": ServerSettings(32, batch_tokens=2048),
    "extract": ServerSettings(64, unified=True, prompt_cache=False, batch_tokens=2048),
    "write": ServerSettings(64, unified=True, prompt_cache=False, batch_tokens=2048, backend_sampling=True),
}
MOST_SLOTS = 256
MOST_BATCH_TOKENS = 4096

type Outcomes = dict[str, list[Outcome]]


def search(job: Job, start: ServerSettings, sort: bool) -> ServerSettings:
    """Change one setting at a time, for as long as that makes the server faster."""

    @cache
    def seconds(settings: ServerSettings) -> float:
        taken = contenders.server(job, settings, sort).seconds
        print(f"{job.rows.stem}{' sorted' * sort}, {settings}: {taken:.1f} s", file=sys.stderr)
        return taken

    changes: list[Callable[[ServerSettings], ServerSettings]] = [
        lambda now: replace(now, blas=not now.blas and blas.plugin().exists()),
        lambda now: replace(now, slots=min(2 * now.slots, MOST_SLOTS)),
        lambda now: replace(now, slots=max(now.slots // 2, 1)),
        lambda now: replace(now, unified=not now.unified),
        lambda now: replace(now, flash_attention=not now.flash_attention),
        lambda now: replace(now, prompt_cache=not now.prompt_cache),
        lambda now: replace(now, batch_tokens=min(2 * now.batch_tokens, MOST_BATCH_TOKENS)),
        lambda now: replace(now, backend_sampling=not now.backend_sampling),
    ]
    # BLAS and the slots depend on each other, so BLAS is tried before them and after.
    for change in [*changes, changes[0]]:
        while seconds(change(start)) < seconds(start):
            start = change(start)
    return start


def prepare(name: str, model: Path, folder: Path, seed: int, scale: float) -> tuple[Job, int]:
    """A workload's job, and the size of its prompts' token trie: the least that can be evaluated."""
    bodies = workloads.make(name, seed, scale)
    workloads.save(bodies, rows := folder / f"{name}.jsonl")
    builder = prompts_of(Settings(), ModelFiles(model.stem, (str(model),)))
    prompts = [builder.build(Request(messages=body["messages"])).tokens for body in bodies]
    longest = max(len(prompt) + body["max_tokens"] for prompt, body in zip(prompts, bodies, strict=True))
    shared = sum(common_length(a, b) for a, b in pairwise(sorted(prompts)))
    # The server rounds a slot up to 256 tokens, and its template may add a few.
    return Job(model, rows, math.ceil((longest + 8) / 256) * 256), sum(map(len, prompts)) - shared


def agreement(job: Job, ours: Outcome, theirs: Outcome) -> str:
    """Of a peer, only greedy rows count: it draws other random numbers."""
    is_us = theirs.run_seconds is not None

    def meaning(answer: str, body: contenders.Body) -> object:
        try:
            return json.loads(answer) if "response_format" in body else answer.strip()
        except ValueError:
            return answer

    triples = zip(job.bodies(), ours.answers, theirs.answers, strict=True)
    same = [
        meaning(a, body) == meaning(b, body) for body, a, b in triples if is_us or not body["temperature"]
    ]
    return f"{sum(same) / len(same):.0%}" if same else "sampled"


def spread(values: list[float], digits: int = 2) -> str:
    return f"{median(values):.{digits}f} ({min(values):.{digits}f}-{max(values):.{digits}f})"


def report(job: Job, trie: int, outcomes: Outcomes, labels: dict[str, str]) -> dict[str, list[float]]:
    """Prints a line for each contender. Returns how many times as fast we were, round by round."""
    ours, bodies = outcomes["gguf-jobs"], job.bodies()
    duplicates = len(bodies) - len(set(map(json.dumps, bodies)))
    ratios = {}
    for name, rounds in outcomes.items():
        last = rounds[-1]
        evaluated = last.evaluated_prompt_tokens
        cells = [job.rows.stem, labels.get(name, name), spread([each.seconds for each in rounds], 1)]
        if rounds is ours:
            busy = median((each.evaluate_seconds or 0) / (each.run_seconds or 1) for each in ours)
            cells[0] += f": {len(bodies)} rows, {duplicates} duplicates"
            used = [each.utilisation_percent for each in ours if each.utilisation_percent is not None]
            cells += [f"{busy:.1%} evaluating" + (f", GPU {spread(used, 0)}% busy" if used else ""), ""]
        else:
            ratios[name] = [theirs.seconds / our.seconds for theirs, our in zip(rounds, ours, strict=True)]
            cells += [spread(ratios[name]), agreement(job, ours[-1], last)]
        cells += [
            f"{evaluated:,} ({evaluated / trie:.3f})" if evaluated else "",
            f"{last.generated_tokens:,}",
        ]
        print("|", " | ".join(cells), "|", flush=True)
    return ratios


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default="smollm2_135m", help="a config's name, or a GGUF")
    parser.add_argument("--workloads", nargs="+", choices=workloads.WORKLOADS, default=[*workloads.WORKLOADS])
    parser.add_argument("--peers", nargs="+", choices=PEERS, default=["server"])
    parser.add_argument("--search", action="store_true")
    parser.add_argument("--slots", type=int, help="the server's, in place of the best known")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--scale", type=float, default=1, help="times the usual number of rows")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    model = Path(obtain(compose_settings([f"model={options.model}"])).shards[0])
    known = BEST_KNOWN_ON_GPU if local_devices(Settings()) else BEST_KNOWN

    print("| workload | contender | seconds | our lead | same answers | prompt tokens (÷ trie) | generated |")
    print("|---" * 7 + "|")
    leads = []
    for name in options.workloads:
        with tempfile.TemporaryDirectory() as folder:
            job, trie = prepare(name, model, Path(folder), options.seed, options.scale)
            runners: dict[str, Callable[[Job], Outcome]] = {"gguf-jobs": contenders.ours}
            labels = {}
            for peer in options.peers:
                if peer in UNTUNED:
                    runners[peer] = UNTUNED[peer]
                    continue
                best, sort = known[name], peer == "sorted"
                best = replace(best, slots=options.slots or best.slots)
                best = search(job, best, sort) if options.search else best
                runners[peer] = partial(contenders.server, settings=best, sort=sort)
                labels[peer] = f"{peer} {best}"
            rounds = [[run(job) for run in runners.values()] for _ in range(options.rounds)]
            outcomes = dict(zip(runners, map(list, zip(*rounds, strict=True)), strict=True))
            leads.append(report(job, trie, outcomes, labels))
    print()
    for peer in options.peers:
        means = [geometric_mean(each) for each in zip(*(lead[peer] for lead in leads), strict=True)]
        print(f"Geometric mean of our lead over {peer}: {spread(means)}")


if __name__ == "__main__":
    main()
