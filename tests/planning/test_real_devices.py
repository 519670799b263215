"""Plans against real llama.cpp devices: RPC servers on the loopback address."""

import json
from contextlib import closing
from dataclasses import replace

import pyarrow.parquet as pq
import pynvml
import pytest

from jobs import launch
from jobs.config import compose_settings
from jobs.engine.supervisor import Engine
from jobs.errors import UsageError, WorkerError
from jobs.hardware.monitor import Monitor
from jobs.llama.loading import LoadError, load
from jobs.models.files import ModelFiles
from jobs.planning import discovery, sizes
from jobs.planning.device import Device
from jobs.planning.node import NodePlan
from jobs.planning.replica import Demand
from tests.support import sparse_models as sparse
from tests.support.fake_gpus import Card, install
from tests.support.runs import with_hook
from tests.support.tiny_models import write_model

MIB = 2**20
# The log rounds each buffer to 0.01 MiB.
ROUNDING = 0.02 * MIB
DEMAND = Demand(rows=16, longest_tokens=256, mean_tokens=256, mean_prompt_tokens=200)
QUESTIONS = ["Name the capital of France.", "What is 2 + 2?", "Say hello.", "Which colour is grass?"]


def node_plan(files, *overrides, demand=DEMAND, log=print):
    return NodePlan(compose_settings(["threads=1", *overrides]), files, demand, log)


def files_of(path):
    return ModelFiles(path.stem, (str(path),))


def assert_loads_as_planned(files, plan):
    (replica,) = plan.replicas
    with closing(load(files, replica)) as loaded:
        allocation = loaded.allocation
    plan.check(replica, allocation)
    for share, actual in zip(replica.devices, allocation.devices, strict=True):
        assert actual.layers == share.layers
        assert actual.weights_bytes == pytest.approx(share.weights_bytes, abs=ROUNDING, rel=0.001)
        assert actual.kv_bytes == pytest.approx(share.kv_bytes, abs=ROUNDING)
        assert actual.compute_bytes <= share.compute_bytes + 2 * MIB
    assert allocation.host.layers == replica.host.layers
    assert allocation.host.kv_bytes == pytest.approx(replica.host.kv_bytes, abs=ROUNDING)
    return replica


@pytest.mark.parametrize(("split", "kv_type"), [([20, 8, 3], "f16"), ([1, 29, 1], "q8_0")])
def test_uneven_splits_of_a_real_model_load_as_planned(servers, smollm, split, kv_type):
    plan = node_plan(files_of(smollm), f"gpus.split={split}", f"context.kv_type={kv_type}")
    assert [share.layers for share in assert_loads_as_planned(files_of(smollm), plan).devices] == split


@pytest.mark.parametrize("kind", ["moe", "sliding", "recurrent", "hybrid"])
def test_each_kind_of_model_loads_as_planned(servers, tmp_path, kind):
    files = files_of(write_model(tmp_path / "model.gguf", kind, layers=7))
    assert_loads_as_planned(files, node_plan(files, "gpus.split=[1,4,3]"))


@pytest.mark.parametrize("spill", ["experts", "layers"])
def test_what_spills_is_what_the_plan_says(servers, sparse_model, spill):
    shape = sparse.Shape("qwen3moe", 8, 256, 256, 2, 4, 64, 512, more=sparse.experts(16, 2, 512))
    files = sparse_model("experts", shape)
    devices = "gpus.devices=[{card:a40,free_mib:36},{card:t4,free_mib:24}]"
    with pytest.raises(WorkerError, match=f"spill={spill}") as refusal:
        node_plan(files, devices)
    assert (refusal.value.status, refusal.value.repeats) == ("does_not_fit", True)
    replica = assert_loads_as_planned(files, node_plan(files, devices, f"spill={spill}"))
    assert 0 < (replica.host_expert_layers if spill == "experts" else replica.host.layers) < 8


def test_an_adapter_counts_on_the_devices_of_its_layers(servers, sparse_model, tmp_path):
    shape = sparse.Shape("llama", 6, 256, 256, 2, 4, 64, 512)
    adapter = sparse.write_sparse_adapter(tmp_path / "adapter.gguf", shape, rank=256)
    files = replace(sparse_model("base", shape), loras=(str(adapter),))
    replica = assert_loads_as_planned(files, node_plan(files, "gpus.split=[4,2,1]"))
    assert replica.devices[0].weights_bytes > 4 * 2 * 256 * 256 * 4


def test_layers_that_land_on_the_cpu_stop_the_worker(servers, tmp_path):
    files = files_of(write_model(tmp_path / "model.gguf", layers=7))
    plan = node_plan(files, "gpus=a40")
    (replica,) = plan.replicas
    fewer = replace(replica, devices=(replace(replica.devices[0], layers=5),))
    with (
        closing(load(files, fewer)) as loaded,
        pytest.raises(WorkerError, match=r"put 5 layers.*the plan has 8"),
    ):
        plan.check(replica, loaded.allocation)


def test_the_dry_run_on_the_node_corrects_too_small_an_allowance(servers, smollm, monkeypatch):
    measure = sizes.ModelSizes._measure
    monkeypatch.setattr(sizes.ModelSizes, "_measure", lambda *both: replace(measure(*both), compute_bytes=0))
    lines = []
    plan = node_plan(files_of(smollm), "gpus.devices=[{card:a40,free_mib:250}]", log=lines.append)
    (share,) = assert_loads_as_planned(files_of(smollm), plan).devices
    assert "more to compute" in lines[0]
    assert share.used_bytes <= 250 * MIB * 7 / 8


def test_a_device_that_refuses_everything_ends_the_tries_and_never_leads_to_the_cpu(servers, smollm):
    servers[0].limit(40 * MIB)
    files = files_of(smollm)
    plan = node_plan(files, "gpus=a40")
    with pytest.raises(LoadError) as refusal:
        load(files, plan.replicas[0])
    with pytest.raises(WorkerError, match=r"GPU 0 \(a40\) could not hold 136 MiB") as end:
        plan.after_failure(plan.replicas[0], refusal.value.log)
    assert end.value.status == "out_of_memory"


def test_only_loopback_addresses_can_name_devices(tiny_model, monkeypatch):
    monkeypatch.setenv("GGUF_JOBS_RPC", "not an address")
    with pytest.raises(UsageError, match=r"127\.0\.0\.1:PORT"):
        node_plan(files_of(tiny_model))


@pytest.fixture
def run(cli, tmp_path):
    def start(model, name, *overrides, prompts=QUESTIONS, max_tokens=8, env=None):
        rows = tmp_path / f"{name}.jsonl"
        rows.write_text("".join(json.dumps({"prompt": prompt}) + "\n" for prompt in prompts))
        common = [f"model.path={model}", f"input={rows}", "threads=1", "cluster.mode=local"]
        done = cli("run", *common, f"output={name}", f"task.max_tokens={max_tokens}", *overrides, env=env)
        assert done.returncode == 0, done.stderr
        tables = (pq.read_table(tmp_path / name / f"{table}.parquet") for table in ("results", "throughput"))
        return [table.to_pylist() for table in tables]

    return start


def test_a_split_model_answers_as_it_does_on_one_device(servers, smollm, run):
    whole, _ = run(smollm, "whole", "gpus=a40")
    split, (attempt,) = run(smollm, "split", "gpus=a40x3", "gpus.split=[20,8,3]")
    assert [row["response"] for row in split] == [row["response"] for row in whole]
    assert "Paris" in split[0]["response"]
    assert attempt["split"] == [20, 8, 3]
    for device in attempt["devices"]:
        assert device["actual_weights_bytes"] == pytest.approx(device["planned_weights_bytes"], rel=0.001)
        assert device["actual_kv_bytes"] == pytest.approx(device["planned_kv_bytes"], abs=ROUNDING)


def test_two_replicas_on_devices_of_their_own_share_one_input(servers, tiny_model, run):
    prompts = [f"{number} is this row's number." for number in range(400)]
    results, attempts = run(tiny_model, "shared", "gpus=a40x2", "slots=4", prompts=prompts, max_tokens=4)
    assert [row["prompt"] for row in results] == prompts
    assert all(row["error"] is None for row in results)
    assert [attempt["split"] for attempt in attempts] == [[3], [3]]
    assert {row["attempt"] for row in results} == {attempt["attempt"] for attempt in attempts}


def test_lanes_answer_as_one_cache_does_and_keep_sharing_prefixes(servers, tiny_model, run):
    prompts = [f"{'Read this. ' * 6}{number // 8} {'is a text. ' * 4}{number}?" for number in range(800)]
    settings = ["gpus=a40", "threads=2", "task.logprobs=true"]
    alone, (one,) = run(tiny_model, "alone", *settings, "slots=128", prompts=prompts, max_tokens=4)
    results, (two,) = run(tiny_model, "lanes", *settings, prompts=prompts, max_tokens=4)
    assert [(each["lanes"], each["slots"], each["restarts"]) for each in (one, two)] == [
        (1, 128, 0),
        (2, 256, 0),
    ]
    for ours, theirs in zip(results, alone, strict=True):
        assert ours["logprobs"][0]["logprob"] == pytest.approx(theirs["logprobs"][0]["logprob"], abs=0.02)
    assert sum(a["response"] == b["response"] for a, b in zip(results, alone, strict=True)) > 760
    assert two["evaluated_prompt_tokens"] < 1.03 * one["evaluated_prompt_tokens"]
    assert two["evaluate_seconds"] <= two["prompt_seconds"] + two["generation_seconds"]
    assert two["devices"][0]["actual_kv_bytes"] == pytest.approx(
        two["devices"][0]["planned_kv_bytes"], rel=0.01
    )


def test_lanes_that_crash_together_give_way_to_one(servers, tiny_model, run, tmp_path):
    crash = "import threading\nif threading.current_thread() is not threading.main_thread(): os.abort()"
    env = with_hook(tmp_path, crash)
    prompts = [f"{number} is a text." for number in range(600)]
    results, (attempt,) = run(tiny_model, "crashed", "gpus=a40", "threads=2", prompts=prompts, env=env)
    assert [row["error"] for row in results] == [None] * 600
    assert (attempt["lanes"], attempt["slots"], attempt["restarts"]) == (1, 128, 1)


def test_a_device_that_refuses_an_allocation_leads_to_a_second_plan_that_works(
    servers, smollm, run, tmp_path
):
    servers[0].limit(110 * MIB)
    results, (attempt,) = run(smollm, "mended", "gpus=a40x2", "replicas=1")
    log = "".join(path.read_text() for path in (tmp_path / "mended/logs").glob("*.log"))
    assert "GPU 0 (a40) could not hold" in log
    assert "Paris" in results[0]["response"]
    assert (attempt["status"], sum(attempt["split"])) == ("done", 31)
    assert attempt["restarts"] >= 1


def test_a_gpu_that_falls_off_the_bus_ends_its_worker_and_loses_no_rows(
    servers, tiny_model, tmp_path, monkeypatch
):
    card = Card("NVIDIA A40", "GPU-a", 1, 45000)
    install(monkeypatch, [card])
    device = Device("a40", 2**33, uuid=card.uuid, endpoint=servers[0].endpoint)
    monkeypatch.setattr(discovery, "_rpc_devices", lambda _: [device])
    answered, poll, check = [], Engine.poll, Monitor.check

    def lose_the_card_after_an_answer(engine, timeout_seconds):
        answered.extend(answers := poll(engine, timeout_seconds))
        card.error = pynvml.NVML_ERROR_GPU_IS_LOST if answered else None
        return answers

    prompts = [f"{number} is this row's number." for number in range(200)]
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps({"prompt": prompt}) + "\n" for prompt in prompts))
    overrides = [f"model.path={tiny_model}", f"input={tmp_path / 'rows.jsonl'}", f"output={tmp_path / 'out'}"]
    settings = compose_settings(
        [*overrides, "slots=2", "threads=1", "task.max_tokens=8", "cluster.mode=local"]
    )
    with monkeypatch.context() as failing:
        failing.setattr(Engine, "poll", lose_the_card_after_an_answer)
        # Without waiting for the next sample.
        failing.setattr(Monitor, "check", lambda monitor, now=True: check(monitor, now=True))
        with pytest.raises(WorkerError, match="fallen off the bus"):
            launch.start(settings)
    card.error = None
    run = launch.start(settings)
    results = pq.read_table(run / "results.parquet").to_pylist()
    attempts = {each["status"]: each for each in pq.read_table(run / "throughput.parquet").to_pylist()}
    assert [(row["prompt"], row["error"]) for row in results] == [(prompt, None) for prompt in prompts]
    assert 0 < len(answered) < len(prompts)
    assert {results[answer.row]["attempt"] for answer in answered} == {attempts["gpu_lost"]["attempt"]}
    assert attempts["done"]["devices"][0]["power_limit_watts"] == 300


def test_utilisation_leaves_out_the_load(servers, tiny_model, tmp_path, monkeypatch):
    card = Card("NVIDIA A40", "GPU-a", 1, 45000)
    install(monkeypatch, [card])
    device = Device("a40", 2**33, uuid=card.uuid, endpoint=servers[0].endpoint)
    monkeypatch.setattr(discovery, "_rpc_devices", lambda _: [device])
    poll, check = Engine.poll, Monitor.check

    def busy_once_loaded(engine, timeout_seconds):
        answers = poll(engine, timeout_seconds)
        card.utilisation = 100 * engine.ready
        return answers

    monkeypatch.setattr(Engine, "poll", busy_once_loaded)
    monkeypatch.setattr(Monitor, "check", lambda monitor, now=True: check(monitor, now=True))
    (tmp_path / "rows.jsonl").write_text('{"prompt": "a"}\n')
    overrides = [f"model.path={tiny_model}", f"input={tmp_path / 'rows.jsonl'}", f"output={tmp_path / 'out'}"]
    run = launch.start(compose_settings([*overrides, "threads=1", "task.max_tokens=8", "cluster.mode=local"]))
    [attempt] = pq.read_table(run / "throughput.parquet").to_pylist()
    assert attempt["devices"][0]["utilisation_percent"] == 100
