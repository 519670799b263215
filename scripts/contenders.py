"""Each way to answer a file of OpenAI Batch rows, timed from its process's start to its results on disk."""

import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from http.client import HTTPConnection
from pathlib import Path
from typing import Any

import pyarrow.parquet as pq

from jobs.hardware.limits import available_memory_bytes, usable_cores
from jobs.llama import blas

type Body = dict[str, Any]

CHAT = "/v1/chat/completions"
LOOP = """
import json, sys, llama_cpp
model, context, threads, rows, results = sys.argv[1:]
llama = llama_cpp.Llama(model, n_ctx=int(context), n_threads=int(threads), n_threads_batch=int(threads),
                        n_gpu_layers=-1, flash_attn=True, verbose=False)
with open(results, "w") as file:
    for line in open(rows):
        body = json.loads(line)["body"]
        if form := body.get("response_format"):
            body["response_format"] = {"type": "json_object", "schema": form["json_schema"]["schema"]}
        print(json.dumps(llama.create_chat_completion(**body)), file=file)
"""


@dataclass(frozen=True)
class Job:
    model: Path
    rows: Path
    # The most tokens that a row takes: the peers are told, and we find out.
    context: int

    def bodies(self) -> list[Body]:
        return [json.loads(line)["body"] for line in self.rows.read_text().splitlines()]


@dataclass(frozen=True)
class Outcome:
    seconds: float
    answers: list[str]
    generated_tokens: int
    # None where the contender does not say.
    evaluated_prompt_tokens: int | None = None
    evaluate_seconds: float | None = None
    run_seconds: float | None = None
    # Of our first GPU.
    utilisation_percent: float | None = None


@dataclass(frozen=True)
class ServerSettings:
    slots: int
    unified: bool = False
    flash_attention: bool = True
    prompt_cache: bool = True
    batch_tokens: int = 512
    backend_sampling: bool = False
    # The plug-in that we use, with the same settings for its threads.
    blas: bool = False

    def flags(self) -> list[str]:
        return [
            *("-np", str(self.slots), "--kv-unified" if self.unified else "--no-kv-unified"),
            *("-fa", "on" if self.flash_attention else "off"),
            *(() if self.prompt_cache else ("--cache-ram", "0")),
            *(("-b", str(self.batch_tokens), "-ub", str(self.batch_tokens)) * (self.batch_tokens > 512)),
            *(("--backend-sampling",) * self.backend_sampling),
        ]

    def __str__(self) -> str:
        return f"`{' '.join(self.flags())}`" + " with BLAS" * self.blas


def ours(job: Job, *overrides: str) -> Outcome:
    seconds, rows, attempts = run_jobs(f"model.path={job.model}", f"input={job.rows}", *overrides)
    return Outcome(
        seconds,
        [row["response"] for row in rows],
        sum(row["completion_tokens"] for row in rows),
        sum(attempt["evaluated_prompt_tokens"] for attempt in attempts),
        sum(attempt["evaluate_seconds"] for attempt in attempts) / len(attempts),
        sum(attempt["run_seconds"] for attempt in attempts) / len(attempts),
        next((use["utilisation_percent"] for use in attempts[0]["devices"]), None),
    )


def run_jobs(*overrides: str) -> tuple[float, list[Body], list[Body]]:
    """The seconds that `jobs.run` takes, its results and its attempts."""
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "jobs.run", "cluster=local", f"output={folder}/run", *overrides]
        started = time.perf_counter()
        done = subprocess.run(
            command, capture_output=True, text=True, env=os.environ | {"XDG_STATE_HOME": folder}
        )
        seconds = time.perf_counter() - started
        if done.returncode:
            sys.exit(done.stdout + done.stderr)
        rows, attempts = (
            pq.read_table(f"{folder}/run/{name}.parquet").to_pylist() for name in ("results", "throughput")
        )
    if errors := [row["error"] for row in rows if row["error"]]:
        sys.exit(f"{len(errors)} rows failed: {errors[0]}")
    return seconds, rows, attempts


def server(job: Job, settings: ServerSettings, sort: bool = False) -> Outcome:
    bodies = job.bodies()
    order = sorted(
        range(len(bodies)), key=lambda index: json.dumps(bodies[index]["messages"]) if sort else ""
    )
    seconds, replies = ask_server(job, settings, CHAT, [bodies[index] for index in order])
    evaluated = sum(reply["timings"]["prompt_n"] for reply in replies)
    return _outcome(seconds, [reply for _, reply in sorted(zip(order, replies, strict=True))], evaluated)


def ask_server(
    job: Job, settings: ServerSettings, path: str, bodies: list[Body], *flags: str
) -> tuple[float, list[Body]]:
    """With as many rows in flight as llama-server has slots."""
    port, started = _free_port(), time.perf_counter()
    command = ["llama-server", "-m", str(job.model), "--port", str(port), "-t", str(usable_cores())]
    command += ["-c", str(job.context * settings.slots), "-ngl", "999", "--fit", "off"]
    if settings.prompt_cache:
        # Its own limit, 8 GiB, holds few prompts of a large model.
        command += ["--cache-ram", str(available_memory_bytes() // 2 // 2**20)]
    command += [*settings.flags(), *flags]
    with _serving(command, port, "/health", llama_environment(settings.blas)):
        replies = _ask_all(lambda body: _post(port, path, body), bodies, settings.slots)
        return time.perf_counter() - started, replies


def llama_environment(with_blas: bool) -> dict[str, str]:
    """For one of llama.cpp's own programs."""
    return os.environ | ({"GGML_BACKEND_PATH": str(blas.plugin()), **blas.ENVIRONMENT} if with_blas else {})


def ollama(job: Job, slots: int = 1) -> Outcome:
    """The model is imported before the clock starts."""
    port = _free_port()
    with tempfile.TemporaryDirectory() as home:
        settings = {"HOST": f"127.0.0.1:{port}", "NUM_PARALLEL": slots, "CONTEXT_LENGTH": job.context}
        settings |= {"FLASH_ATTENTION": 1, "NO_CLOUD": 1, "MODELS": home}
        environment = (
            os.environ | {"HOME": home} | {f"OLLAMA_{key}": str(value) for key, value in settings.items()}
        )
        # Unasked, Ollama penalises repeats, which no other contender does.
        Path(home, "Modelfile").write_text(
            f"FROM {job.model.resolve()}\nPARAMETER num_thread {usable_cores()}\nPARAMETER repeat_penalty 1\n"
        )
        with _serving(["ollama", "serve"], port, "/", environment):
            subprocess.run(
                ["ollama", "create", "any"], cwd=home, env=environment, check=True, capture_output=True
            )
        bodies, started = job.bodies(), time.perf_counter()
        with _serving(["ollama", "serve"], port, "/", environment):
            replies = _ask_all(lambda body: _post(port, CHAT, body), bodies, slots)
            return _outcome(time.perf_counter() - started, replies)


def loop(job: Job) -> Outcome:
    with tempfile.NamedTemporaryFile("r") as results:
        arguments = map(str, (job.model, job.context, usable_cores(), job.rows, results.name))
        started = time.perf_counter()
        subprocess.run([sys.executable, "-c", LOOP, *arguments], check=True)
        return _outcome(time.perf_counter() - started, list(map(json.loads, results)))


def _outcome(seconds: float, replies: list[Body], evaluated_prompt_tokens: int | None = None) -> Outcome:
    answers = [reply["choices"][0]["message"]["content"] for reply in replies]
    generated = sum(reply["usage"]["completion_tokens"] for reply in replies)
    return Outcome(seconds, answers, generated, evaluated_prompt_tokens)


def _ask_all(ask: Callable[[Body], Body], bodies: list[Body], in_flight: int) -> list[Body]:
    with ThreadPoolExecutor(in_flight) as pool, tempfile.TemporaryFile("w") as results:
        replies = list(pool.map(ask, bodies))
        results.writelines(json.dumps(reply) + "\n" for reply in replies)
    return replies


def _post(port: int, path: str, body: Body) -> Body:
    connection = HTTPConnection("127.0.0.1", port)
    connection.request("POST", path, json.dumps(body), {"Content-Type": "application/json"})
    response = connection.getresponse()
    reply: Body = json.load(response)
    connection.close()
    if response.status != 200:
        raise RuntimeError(f"the server answered {response.status}: {reply}")
    return reply


@contextmanager
def _serving(
    command: list[str], port: int, health: str, environment: dict[str, str] | None = None
) -> Iterator[None]:
    with (
        tempfile.TemporaryFile("w+") as log,
        subprocess.Popen(command, stdout=log, stderr=log, env=environment) as process,
    ):
        try:
            while not _is_healthy(port, health):
                if process.poll() is not None:
                    log.seek(0)
                    raise RuntimeError(f"{command[0]} did not start: {log.read()[-2000:]}")
                time.sleep(0.02)
            yield
        finally:
            process.terminate()


def _is_healthy(port: int, path: str) -> bool:
    connection = HTTPConnection("127.0.0.1", port)
    with suppress(ConnectionError):
        connection.request("GET", path)
        return connection.getresponse().status == 200
    return False


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])
