"""The real CUDA path. These skip without an NVIDIA GPU and a CUDA build."""

import os
import pickle
import subprocess
import sys
from dataclasses import replace

import pynvml
import pytest

from jobs.hardware.gpus import list_gpus, nvml
from jobs.llama import build, probe
from jobs.models.files import ModelFiles
from jobs.planning.batch import MOST_LANES
from jobs.planning.discovery import local_devices
from jobs.planning.node import NodePlan
from jobs.planning.replica import Demand
from jobs.settings import Settings
from tests.support import sparse_models as sparse
from tests.support.runs import attempts, results, write_rows

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not (build.has_cuda() and list_gpus()), reason="needs an NVIDIA GPU and a CUDA build"),
]
DEMAND = Demand(rows=1000, longest_tokens=1024, mean_tokens=1024, mean_prompt_tokens=900)
QUESTIONS = [f"Question {n}: what is the capital of France?" for n in range(256)]


@pytest.fixture
def run(cli, tmp_path):
    def start(model, *overrides, prompts=QUESTIONS, output="out"):
        rows = write_rows(tmp_path / "rows.jsonl", [{"prompt": prompt} for prompt in prompts])
        common = [f"input={rows}", f"output={output}", "task.max_tokens=24", "cluster.mode=local"]
        done = cli("run", f"model.path={model}", *common, *overrides)
        assert done.returncode == 0, done.stderr
        return results(tmp_path / output), attempts(tmp_path / output)

    return start


def assert_as_planned(attempt):
    for device in attempt["devices"]:
        planned, actual = (
            sum(device[f"{which}_{part}_bytes"] for part in ("weights", "kv", "compute"))
            for which in ("planned", "actual")
        )
        assert actual == pytest.approx(planned, rel=0.02)
        assert device["peak_used_bytes"] > 0


def test_a_run_is_wholly_on_the_gpu_as_planned(run, smollm):
    rows, (attempt,) = run(smollm, "replicas=1")
    assert sum("Paris" in row["response"] for row in rows) > 200
    assert attempt["split"] == [31]
    assert attempt["driver"]
    assert_as_planned(attempt)


def test_lanes_answer_as_one_cache_does(run, smollm):
    prompts = [f"Repeat this number: {number * 37}" for number in range(1200)]
    common = smollm, "replicas=1", "task.max_tokens=12", "task.temperature=0", "threads=4"
    alone, _ = run(*common, "slots=128", prompts=prompts, output="alone")
    dealt, (attempt,) = run(*common, prompts=prompts)
    assert (attempt["lanes"], attempt["restarts"]) == (MOST_LANES, 0)
    assert_as_planned(attempt)
    # Each answer holds its row's own number. A near tie may fall either way.
    assert sum(a["response"] == b["response"] for a, b in zip(alone, dealt, strict=True)) > 0.7 * len(prompts)


def test_a_model_that_fills_the_gpu_loads_at_the_first_try(run, tmp_path):
    model = sparse.write_sparse_model(tmp_path / "8b.gguf", sparse.LLAMA_8B, "Q4_K", tokenizer=True)
    _, (attempt,) = run(model, "replicas=1", "task.max_tokens=8192", "task.logit_bias={128255:100}")
    assert attempt["restarts"] == 0
    assert_as_planned(attempt)


def test_a_split_over_two_gpus_is_as_planned(run, smollm):
    count = len(local_devices(Settings()))
    if count < 2:
        pytest.skip("needs two GPUs")
    _, (attempt,) = run(smollm, f"gpus.split={[24, 7] + [0] * (count - 2)}")
    assert attempt["split"] == [24, 7]
    assert_as_planned(attempt)


def test_a_uuid_selects_the_card_that_nvml_knows_by_it(monkeypatch):
    for device in local_devices(Settings()):
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", device.uuid)
        assert [found.uuid for found in local_devices(Settings())] == [device.uuid]


def test_a_real_refusal_leads_to_a_smaller_plan(smollm):
    files = ModelFiles("smollm", (str(smollm),))
    plan = NodePlan(Settings(replicas=1), files, DEMAND, print)
    (replica,) = plan.replicas
    # 360 GiB of cache.
    greedy = replace(replica, cache_tokens=2**24)
    code = (
        "import pickle, sys; from jobs.llama import library, loading; "
        "library.start(echo=True); loading.load(*pickle.load(sys.stdin.buffer))"
    )
    environment = os.environ | probe.child_environment(replica)
    child = subprocess.run(
        [sys.executable, "-c", code],
        input=pickle.dumps((files, greedy)),
        capture_output=True,
        env=environment,
    )
    assert (
        plan.after_failure(replica, child.stderr.decode()).devices[0].kv_bytes < replica.devices[0].kv_bytes
    )


def test_planning_leaves_no_cuda_context_in_this_process(smollm):
    plan = NodePlan(Settings(), ModelFiles("smollm", (str(smollm),)), DEMAND, print)
    with nvml():
        handles = [
            pynvml.nvmlDeviceGetHandleByUUID(share.uuid) for each in plan.replicas for share in each.devices
        ]
        users = [
            user.pid for handle in handles for user in pynvml.nvmlDeviceGetComputeRunningProcesses(handle)
        ]
    assert handles
    assert os.getpid() not in users
