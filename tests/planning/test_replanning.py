"""What the node does after a failed allocation, or when a row outgrows the context."""

import pytest

from jobs.config import compose_settings
from jobs.errors import WorkerError
from jobs.models.files import ModelFiles
from jobs.planning.node import MAX_FAILURES, NodePlan
from jobs.planning.replica import Demand
from tests.support.fake_gpus import Card, install

DEMAND = Demand(rows=1000, longest_tokens=2048, mean_tokens=2048, mean_prompt_tokens=1800)
# In the words of llama.cpp's source.
CACHE_REFUSED = """ggml_backend_cuda_buffer_type_alloc_buffer: allocating 9000.00 MiB on device 1: cudaMalloc failed: out of memory
ggml_backend_buft_alloc_buffer_n_default: failed to allocate CUDA1 buffer of size 9437184000
llama_init_from_model: failed to initialize the context: failed to allocate buffer for kv cache
"""  # noqa: E501
POOL_ABORTED = "CUDA error: out of memory\n  current device: 0, in function alloc at ggml-cuda.cu:492\n"
RECOVERED = """ggml_gallocr_reserve_n_impl: failed to allocate CUDA0 buffer of size 1048576000
sched_reserve: compute buffer allocation failed, retrying without pipeline parallelism
"""


@pytest.fixture
def on_a40s(monkeypatch, llama_70b):
    def plan(count, *overrides):
        install(monkeypatch, [Card("NVIDIA A40", f"GPU-{n}", n, 45500) for n in range(count)])
        monkeypatch.setattr(NodePlan, "_dry_run", lambda _, replica: replica)
        return NodePlan(compose_settings(list(overrides)), llama_70b, DEMAND, print)

    return plan


@pytest.mark.parametrize(("log", "place"), [(CACHE_REFUSED, 1), (POOL_ABORTED, 0)])
def test_the_device_that_failed_is_given_less_and_the_other_replica_is_left_alone(on_a40s, log, place):
    plan = on_a40s(4)
    other, replica = plan.replicas
    smaller = plan.after_failure(replica, log)
    before = replica.devices[place]
    (after,) = (share for share in smaller.devices if share.uuid == before.uuid)
    assert after.used_bytes < 0.9 * before.used_bytes
    assert (smaller.index, smaller.gpu_layers) == (1, 81)
    assert smaller.slots < replica.slots
    assert {share.uuid for share in smaller.devices} == {share.uuid for share in replica.devices}
    assert plan.replicas == [other, smaller]


@pytest.mark.parametrize(
    "log", ["", RECOVERED, RECOVERED + "CUDA error: an illegal memory access was encountered\n"]
)
def test_other_failures_change_nothing(on_a40s, log):
    plan = on_a40s(2)
    assert plan.after_failure(plan.replicas[0], log) is None


@pytest.mark.parametrize("cards", [2, 8])
def test_the_tries_are_bounded_and_never_reach_the_cpu(on_a40s, cards):
    plan, tried = on_a40s(cards, "replicas=1"), []

    def fail_for_ever():
        while True:
            tried.append(plan.after_failure(plan.replicas[0], POOL_ABORTED))

    with pytest.raises(WorkerError, match="no smaller plan") as end:
        fail_for_ever()
    assert end.value.status == "out_of_memory"
    assert 1 <= len(tried) <= MAX_FAILURES
    assert {replica.gpu_layers for replica in tried} == {81}


def test_the_context_grows_for_a_long_row_as_far_as_memory_goes(on_a40s):
    plan = on_a40s(2, "slots=2")
    grown = plan.grown(plan.replicas[0], 30_000)
    assert (grown.slots, grown.gpu_layers) == (2, 81)
    assert 30_000 <= grown.context <= grown.cache_tokens
    assert plan.grown(grown, 120_000) is None
    assert plan.grown(grown, 50_000).context >= 50_000


@pytest.mark.parametrize("slots", ["slots=8", "slots=null"])
def test_slots_that_crashes_took_away_do_not_come_back_with_a_longer_row(on_a40s, slots):
    plan = on_a40s(4, slots, "replicas=1")
    (first,) = plan.replicas
    narrowed = plan.narrowed(first)
    assert plan.grown(narrowed, 30_000).slots <= narrowed.slots == first.slots // 2


def test_the_context_never_grows_past_the_users_or_the_models(tiny_model):
    files, demand = ModelFiles("tiny", (str(tiny_model),)), Demand(1, 100, 100, 50)
    fixed = NodePlan(compose_settings(["gpus=cpu", "context=512"]), files, demand, print)
    assert fixed.grown(fixed.replicas[0], 600) is None
    free = NodePlan(compose_settings(["gpus=cpu"]), files, demand, print)
    assert free.grown(free.replicas[0], 2049) is None
    assert free.grown(free.replicas[0], 2048).context == 2048


def test_a_cpu_replica_drops_slots_when_the_host_refuses_its_cache(smollm):
    plan = NodePlan(compose_settings(["gpus=cpu"]), ModelFiles("smollm", (str(smollm),)), DEMAND, print)
    (replica,) = plan.replicas
    smaller = plan.after_failure(replica, CACHE_REFUSED.replace("CUDA1", "CPU"))
    assert smaller.host.kv_bytes < 0.8 * replica.host.kv_bytes
