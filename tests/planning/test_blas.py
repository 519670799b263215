"""When a CPU replica gets llama.cpp's BLAS backend, and what it then computes."""

import json
import subprocess
from array import array
from contextlib import closing

import numpy as np
import pyarrow.parquet as pq
import pytest

from jobs.config import compose_settings
from jobs.engine.sampling import log_probabilities
from jobs.errors import WorkerError
from jobs.llama import blas
from jobs.llama.build import cpu_flags
from jobs.llama.context import Context
from jobs.llama.loading import load
from jobs.llama.vocabulary import Vocabulary
from jobs.models.files import ModelFiles
from jobs.planning.catalogue import named_devices
from jobs.planning.fitting import Node
from jobs.planning.planner import plan_on
from jobs.planning.replica import Demand, Replica
from scripts.workloads import docstrings
from tests.support import sparse_models as sparse

pytestmark = pytest.mark.skipif(
    "avx2" not in cpu_flags() or "amx_int8" in cpu_flags(), reason="needs an x86 CPU without AMX"
)
PROSE = Demand(rows=1000, longest_tokens=300, mean_tokens=200, mean_prompt_tokens=100)


@pytest.fixture(scope="module")
def llama_8b(sparse_model):
    return sparse_model("llama8b", sparse.LLAMA_8B)


def planned(files, *overrides, demand=PROSE, memory_bytes=None):
    settings = compose_settings(list(overrides))
    node = Node(named_devices(settings.gpus), 8, memory_bytes)
    return plan_on(node, settings, files, demand).require_fit().replicas[0]


def predictions(path, tokens, with_blas):
    replica = Replica(1, 1, 256, 256, threads=2, blas=with_blas)
    with closing(load(ModelFiles("test", (str(path),)), replica)) as loaded:
        text = array("i", Vocabulary(loaded.vocab).tokenize(" ".join(docstrings()[:20])))
        logits = Context(loaded.contexts[0]).decode([(0, text[:tokens], min(tokens, 32))])
        return np.array([log_probabilities(row) for row in logits])


def test_the_plan_has_room_for_the_output_matrix_in_float32(llama_8b):
    wide, plain = (planned(llama_8b, "slots=8", f"reproducible={each}") for each in ("false", "true"))
    assert (wide.blas, plain.blas) == (True, False)
    assert wide.host.used_bytes - plain.host.used_bytes == 128_256 * 4096 * 4


def test_it_is_left_out_where_it_would_not_help(llama_8b, sparse_model):
    assert not planned(llama_8b, "gpus=a40").blas
    assert not planned(llama_8b, "threads=128").blas
    assert not planned(llama_8b, demand=Demand(1, 300, 200, 100)).blas
    assert not planned(sparse_model("q4", sparse.LLAMA_8B, "Q4_K")).blas


def test_a_job_that_fits_only_without_it_still_runs(llama_8b):
    assert [planned(llama_8b, memory_bytes=gib * 2**30).blas for gib in (10, 12)] == [False, True]


def test_only_rows_with_long_answers_get_a_wide_batch(llama_8b):
    labels = Demand(rows=1000, longest_tokens=900, mean_tokens=864, mean_prompt_tokens=860, common_tokens=800)
    assert [planned(llama_8b, demand=each).slots for each in (labels, PROSE)] == [24, 128]


def test_a_large_batch_is_nearer_to_float32_with_it(smollm, tmp_path):
    command = ["llama-quantize", "--allow-requantize", smollm, tmp_path / "f32.gguf", "F32"]
    subprocess.run(command, check=True, capture_output=True)
    exact = predictions(tmp_path / "f32.gguf", 128, with_blas=False)
    wide, plain = (np.abs(exact - predictions(smollm, 128, each)).mean() for each in (True, False))
    assert wide < plain / 4


def test_a_batch_below_the_slow_sizes_does_not_reach_it(smollm):
    for tokens, same in (blas.SLOW_SIZES.start - 1, True), (blas.SLOW_SIZES.start, False):
        assert np.array_equal(*(predictions(smollm, tokens, each) for each in (True, False))) == same


def test_a_damaged_plugin_is_named(smollm, tmp_path, monkeypatch):
    (tmp_path / "plugin.so").write_text("damaged")
    monkeypatch.setattr(blas, "plugin", lambda: tmp_path / "plugin.so")
    with pytest.raises(WorkerError, match=r"plugin\.so cannot be loaded"):
        predictions(smollm, 8, with_blas=True)


def test_a_run_uses_it_unasked(cli, smollm, tmp_path):
    capitals = {"France": "Paris", "Italy": "Rome", "Japan": "Tokyo", "Spain": "Madrid"}
    rows = [
        {"prompt": f"{n}. What is the capital of {land}?", "city": city}
        for n in range(10)
        for land, city in capitals.items()
    ]
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    done = cli(
        "run",
        f"model.path={smollm}",
        "input=rows.jsonl",
        "output=out",
        "task.max_tokens=10",
        "cluster=local",
        "gpus=cpu",
        "threads=2",
    )
    assert "on the CPU with BLAS" in done.stdout + done.stderr
    results = pq.read_table(tmp_path / "out/results.parquet").to_pylist()
    assert sum(row["city"] in row["response"] for row in results) >= 36
