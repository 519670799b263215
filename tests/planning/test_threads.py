import pytest

from jobs.config import compose_settings
from jobs.planning.catalogue import named_devices
from jobs.planning.fitting import Node
from jobs.planning.planner import plan_on
from jobs.planning.replica import Demand


@pytest.mark.parametrize(("cores", "threads"), [(None, 2), (2, 1), (12, 6), (64, 8)])
def test_a_gpu_replica_asks_for_two_cores_and_uses_up_to_eight(qwen_7b, cores, threads):
    settings = compose_settings(["gpus=a40x2"])
    demand = Demand(rows=1000, longest_tokens=512, mean_tokens=512, mean_prompt_tokens=400)
    plan = plan_on(Node(named_devices(settings.gpus), cores), settings, qwen_7b, demand)
    assert [replica.threads for replica in plan.replicas] == [threads] * 2
