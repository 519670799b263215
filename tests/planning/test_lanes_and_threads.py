from dataclasses import replace

import pytest

from jobs.config import compose_settings
from jobs.planning.batch import MOST_LANES
from jobs.planning.catalogue import named_devices
from jobs.planning.fitting import Node
from jobs.planning.planner import plan_on
from jobs.planning.replica import Demand

DEMAND = Demand(rows=10_000, longest_tokens=512, mean_tokens=512, mean_prompt_tokens=400)


def replicas(files, *overrides, cores=None, memory_bytes=None, **demand):
    settings = compose_settings(["gpus=a40", *overrides])
    node = Node(named_devices(settings.gpus), cores, memory_bytes)
    return plan_on(node, settings, files, replace(DEMAND, **demand)).replicas


@pytest.mark.parametrize(
    ("cores", "lanes", "threads"),
    [(None, MOST_LANES, MOST_LANES + 1), (2, 1, 1), (4, 2, 2), (12, MOST_LANES, 6), (64, MOST_LANES, 8)],
)
def test_a_gpu_replica_needs_a_core_for_each_lane_and_uses_up_to_eight(qwen_7b, cores, lanes, threads):
    planned = replicas(qwen_7b, "gpus=a40x2", cores=cores)
    assert [(replica.lanes, replica.threads) for replica in planned] == [(lanes, threads)] * 2


@pytest.mark.parametrize(
    ("override", "demand"),
    [
        ("slots=128", {}),
        ("reproducible=true", {}),
        ("gpus=cpu", {}),
        ("gpus=a40", {"rows": 100}),
        ("workers=8", {"rows": 1000}),
        ("gpus=a40", {"embeddings": True}),
        ("gpus=a40", {"memory_bytes": 5 * 2**29 - 2**27}),
    ],
)
def test_one_lane_is_all_that_some_jobs_get(qwen_7b, override, demand):
    assert [replica.lanes for replica in replicas(qwen_7b, override, **demand)] == [1]


def test_lanes_take_only_memory_that_a_full_batch_leaves(qwen_7b):
    seen = set()
    for free_mib in range(9000, 26000, 1000):
        card = f"gpus.devices=[{{card:a40,free_mib:{free_mib}}}]"
        [replica], [alone] = replicas(qwen_7b, card), replicas(qwen_7b, card, "threads=1")
        [share] = replica.devices
        assert replica.slots == alone.slots
        assert share.kv_bytes == replica.lanes * alone.devices[0].kv_bytes
        assert share.used_bytes <= (free_mib - 512 * replica.lanes) * 2**20
        seen.add(replica.lanes)
    assert seen == set(range(1, MOST_LANES + 1))
