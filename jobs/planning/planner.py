"""Settings, a model and its rows become a plan."""

import math
from dataclasses import replace

from jobs.errors import DoesNotFitError, UsageError
from jobs.hardware.limits import available_memory_bytes, usable_cores
from jobs.llama.build import check_instructions
from jobs.llama.loading import LoadError
from jobs.models.files import ModelFiles
from jobs.planning.alternatives import alternatives
from jobs.planning.batch import MAX_SEQUENCES
from jobs.planning.catalogue import named_devices, names_cards
from jobs.planning.device import Device
from jobs.planning.discovery import local_devices
from jobs.planning.fitting import HOST_CACHE_SPARE, Fitting, Node
from jobs.planning.placement import MAX_SPLIT_DEVICES
from jobs.planning.plan import CPU_REPLICA_BYTES, GPU_REPLICA_BYTES, WORKER_BYTES, Plan
from jobs.planning.replica import Demand, Replica
from jobs.planning.sizes import KV_TYPES, open_sizes
from jobs.settings import Settings

MAX_CONTEXT = 2**24
MAX_REPLICAS = 256
MAX_THREADS = 512


def make_plan(
    settings: Settings,
    files: ModelFiles,
    demand: Demand,
    devices: list[Device] | None = None,
    queued: bool = False,
) -> Plan:
    """Plan on `devices`, else on the cards that the settings name, else on this machine's own.

    A `queued` job runs on another machine, so this one's GPUs, cores and memory do not count.
    """
    check_instructions()
    if devices is None:
        devices = devices_to_plan_on(settings, queued)
    return plan_on(Node(devices) if queued else local_node(devices), settings, files, demand)


def devices_to_plan_on(settings: Settings, queued: bool = False) -> list[Device]:
    return named_devices(settings.gpus) if queued or names_cards(settings.gpus) else local_devices(settings)


def local_node(devices: list[Device]) -> Node:
    return Node(devices, usable_cores(), available_memory_bytes())


def plan_on(node: Node, settings: Settings, files: ModelFiles, demand: Demand) -> Plan:
    _check(settings, node)
    refused = Plan(fits=False, model=files.name, demand=demand, devices=tuple(node.devices))
    try:
        with open_sizes(files) as sizes:
            fitting = Fitting(settings, sizes, demand, node)
            if reason := fitting.obstacle():
                return replace(
                    refused, reason=reason, alternatives=alternatives(fitting), overfull=fitting.overfull()
                )
            replicas = fitting.replicas()
    except LoadError as error:
        raise UsageError(str(error)) from None
    host_bytes = WORKER_BYTES + sum(map(_host_bytes, replicas))
    cpus = sum(replica.threads for replica in replicas)
    return replace(refused, fits=True, replicas=replicas, host_bytes=host_bytes, cpus=cpus)


def _host_bytes(replica: Replica) -> int:
    assert replica.host is not None
    buffers = replica.host.used_bytes + math.ceil(HOST_CACHE_SPARE * replica.host.kv_bytes)
    return buffers + (GPU_REPLICA_BYTES if replica.devices else CPU_REPLICA_BYTES)


def _check(settings: Settings, node: Node) -> None:
    gpus = settings.gpus
    if (kv_type := settings.context.kv_type) not in KV_TYPES:
        raise UsageError(f"context.kv_type={kv_type} is not known. Use one of: {', '.join(KV_TYPES)}.")
    for key, number, most in (
        ("context", settings.context.tokens, MAX_CONTEXT),
        ("slots", settings.slots, MAX_SEQUENCES),
        ("replicas", settings.replicas, MAX_REPLICAS),
        ("threads", settings.threads, MAX_THREADS),
        ("gpus.layers", gpus.layers, 2**16),
    ):
        if number is not None and not 1 <= number <= most:
            raise UsageError(f"{key}={number} is out of range. Give 1 to {most}, or leave it out.")
    if gpus.layers is not None and settings.spill != "layers":
        raise UsageError("gpus.layers leaves the other layers to the CPU. Allow that with spill=layers.")
    if gpus.split:
        _check_split(gpus.split, len(node.devices), settings.replicas)


def _check_split(split: list[float], devices: int, replicas: int | None) -> None:
    if len(split) != devices:
        raise DoesNotFitError(
            f"gpus.split has {len(split)} shares for {devices} GPUs. Give one share for each GPU."
        )
    if not (min(split) >= 0 and 0 < sum(split) < math.inf):
        raise UsageError("gpus.split takes shares or layer counts, none below 0, such as gpus.split=[2,1].")
    if sum(share > 0 for share in split) > MAX_SPLIT_DEVICES:
        raise UsageError(
            f"llama.cpp splits a model over at most {MAX_SPLIT_DEVICES} GPUs. Give gpus.split fewer."
        )
    if replicas not in (None, 1):
        raise UsageError(
            "gpus.split describes one replica on all the GPUs. Leave out replicas or gpus.split."
        )
