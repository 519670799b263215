"""One set of settings against one node: the replicas that it gives, or the reason why there are none."""

import math
from dataclasses import dataclass, replace
from functools import cached_property

from jobs.planning.batch import BATCH_TOKENS, MOST_LANES, WIDE_SLOTS, Batching
from jobs.planning.bisection import greatest
from jobs.planning.catalogue import describe_cards
from jobs.planning.device import RESERVE_BYTES, Device
from jobs.planning.footprint import Footprint
from jobs.planning.placement import Load, by_shares
from jobs.planning.plan import CPU_REPLICA_BYTES, GPU_REPLICA_BYTES, size_text
from jobs.planning.replica import Demand, Replica
from jobs.planning.search import Group, Layout, Search
from jobs.planning.sizes import ModelSizes
from jobs.settings import Settings

# The threads that a job asks for: where the host computes, and where it only feeds a GPU's one lane.
HOST_THREADS = 8
FEEDING_THREADS = 2
# On the host, a third of the cache's size stays free for the rest of the job and the machine.
HOST_CACHE_SPARE = 1 / 3


@dataclass(frozen=True)
class Node:
    devices: list[Device]
    # None before the queue, where the job asks for what it needs.
    cores: int | None = None
    memory_bytes: int | None = None


@dataclass(frozen=True)
class Fitting:
    settings: Settings
    sizes: ModelSizes
    demand: Demand
    node: Node

    def obstacle(self) -> str | None:
        """Why the job does not fit. Far cheaper than `replicas`, which also sizes the batch."""
        name, context, trained = self.sizes.name, self.batching.needed_context, self.sizes.trained_context
        if 0 < trained < context:
            return f"{name} was trained on contexts of {trained} tokens, and cannot take {context}."
        if self.node.devices and not self._groups:
            return self._device_shortage()
        fewest = self.batching.fewest_slots
        layouts = [self._search.layout(group, fewest) for group in self._groups]
        loads = [layout.load for layout in layouts if layout] or [
            self._on_host(fewest)
        ] * self._least_replicas
        needed = sum(load.host_share(0).used_bytes + CPU_REPLICA_BYTES for load in loads)
        if self.node.memory_bytes is not None and needed > self.node.memory_bytes:
            return (
                f"{name} needs {size_text(needed)} of host memory at context {context}; "
                f"this job can have {size_text(self.node.memory_bytes)}."
            )
        return None

    def replicas(self) -> tuple[Replica, ...]:
        """Only for a job without an obstacle."""
        if self.node.devices:
            layouts = self._search.layouts(self._groups, self.node.devices)
        else:
            slots = self._cpu_slots()
            layouts = [Layout(slots, self._on_host(slots), [])] * self._least_replicas
        return tuple(self._replica(layout, index, len(layouts)) for index, layout in enumerate(layouts))

    def overfull(self) -> Replica | None:
        """The user's own split, if that is what does not fit."""
        if not self.settings.gpus.split or not self.node.devices or self._groups:
            return None
        load = self._search.loads(self.batching.fewest_slots)[-1]
        split = by_shares(self.node.devices, self.settings.gpus.split, load.gpu_layers)
        return self._replica(Layout(self.batching.fewest_slots, load, split), 0, 1)

    @cached_property
    def batching(self) -> Batching:
        plain = Batching(
            self.demand,
            on_gpu=bool(self.node.devices),
            context=self.settings.context.tokens,
            slots=self.settings.slots,
            kv_type=self.settings.context.kv_type,
            trained_context=self.sizes.trained_context,
            sequences_cost_memory=self.sizes.sequences_cost_memory,
            least_batch_tokens=self.sizes.least_batch_tokens,
        )
        wide = replace(plain, blas=True)
        return wide if self._gains_by_blas and self._fits_host(wide.replica(wide.fewest_slots)) else plain

    @property
    def _gains_by_blas(self) -> bool:
        """Never with `reproducible`, whose answers must not depend on whether it is used."""
        return (
            not (self.node.devices or self.settings.reproducible)
            and self.demand.rows * self.demand.mean_prompt_tokens >= BATCH_TOKENS
            and self._threads(self._least_replicas, on_host=True) <= self.sizes.blas_threads
        )

    @cached_property
    def _search(self) -> Search:
        batching, gpus = self.batching, self.settings.gpus
        return Search(
            self._footprint,
            batching.fewest_slots,
            batching.most_slots,
            spill=self.settings.spill,
            shares=tuple(gpus.split),
            gpu_layers=gpus.layers,
            host_bytes=self._host_bytes,
            cache_tokens=lambda slots: batching.replica(slots).cache_tokens,
        )

    @cached_property
    def _groups(self) -> list[Group]:
        if not self.node.devices:
            return []
        groups = self._search.groups(self.node.devices, self.settings.replicas)
        return groups[: self.settings.replicas or max(self.demand.rows, 1)]

    @property
    def _least_replicas(self) -> int:
        return self.settings.replicas or 1

    @property
    def _host_bytes(self) -> float:
        """For the buffers of one replica that computes on the host."""
        return (self.node.memory_bytes or math.inf) / self._least_replicas - CPU_REPLICA_BYTES

    def _footprint(self, slots: int) -> Footprint:
        return self.sizes.footprint(self.batching.replica(slots))

    def _on_host(self, slots: int) -> Load:
        footprint = self._footprint(slots)
        return Load(footprint, host_layers=footprint.layers)

    def _fits_host(self, replica: Replica) -> bool:
        footprint = self.sizes.footprint(replica)
        share = Load(footprint, host_layers=footprint.layers).host_share(0)
        return share.used_bytes + HOST_CACHE_SPARE * share.kv_bytes <= self._host_bytes

    def _cpu_slots(self) -> int:
        def if_it_fits(slots: int) -> int | None:
            return slots if self._fits_host(self.batching.replica(slots)) else None

        fewest = self.batching.fewest_slots
        return greatest(if_it_fits, fewest + 1, self.batching.most_slots) or fewest

    def _threads(self, replicas: int, on_host: bool, lanes: int = 1) -> int:
        usual = HOST_THREADS if on_host else FEEDING_THREADS + lanes - 1
        cores = usual if self.node.cores is None else max(self.node.cores // replicas, 1)
        # Beside a GPU, cores that the job has anyway share the sampling.
        return self.settings.threads or (cores if on_host else min(cores, HOST_THREADS))

    def _lanes(self, layout: Layout, replicas: int) -> int:
        """As many as the rows fill and the cores feed, in what memory a full batch leaves on one GPU."""
        settings, load, demand = self.settings, layout.load, self.demand
        if len(layout.split) != 1 or load.spills or layout.slots < WIDE_SLOTS:
            return 1
        if settings.slots or settings.reproducible or demand.embeddings or self.sizes.weights.projector_bytes:
            return 1
        [(device, _)] = layout.split

        def if_they_fit(lanes: int) -> int | None:
            wider = Load(load.footprint.with_lanes(lanes))
            # Each lane has its own scratch pool.
            fits = wider.least_bytes + (lanes - 1) * RESERVE_BYTES <= device.room_bytes
            return lanes if fits and replicas * wider.host_share(0).used_bytes <= host_bytes else None

        host_bytes = (self.node.memory_bytes or math.inf) - replicas * GPU_REPLICA_BYTES
        filled = demand.rows * demand.branches // (settings.workers * replicas * layout.slots)
        most = min(MOST_LANES, filled, self._threads(replicas, on_host=False, lanes=MOST_LANES))
        return greatest(if_they_fit, 2, most) or 1

    def _replica(self, layout: Layout, index: int, count: int) -> Replica:
        lanes = self._lanes(layout, count)
        load = replace(layout.load, footprint=layout.load.footprint.with_lanes(lanes))
        return replace(
            self.batching.replica(layout.slots),
            lanes=lanes,
            threads=self._threads(count, load.spills, lanes),
            devices=load.shares(layout.split),
            index=index,
            gpu_layers=load.gpu_layers,
            total_layers=load.footprint.layers,
            host_expert_layers=load.host_expert_layers,
            projector_bytes=load.footprint.weights.projector_bytes,
            host=load.host_share((self.node.memory_bytes or 0) // count),
        )

    def _device_shortage(self) -> str:
        name, context, devices = self.sizes.name, self.batching.needed_context, self.node.devices
        if overfull := self.overfull():
            share = max(
                overfull.devices, key=lambda share: share.used_bytes - devices[share.index].room_bytes
            )
            room_bytes = devices[share.index].room_bytes
            return (
                f"gpus.split puts {size_text(share.used_bytes)} of {name} on GPU {share.index} "
                f"({share.card}) at context {context}; it has room for {size_text(room_bytes)}."
            )
        count = self.settings.replicas or 1
        least = min(self._search.loads(self.batching.fewest_slots), key=lambda load: load.least_bytes)
        needed = least.least_bytes
        spilling = f" on GPUs, even with spill={self.settings.spill}," if least.spills else ""
        free = sum(device.free_bytes for device in devices)
        slots = f" with {self.settings.slots} slots" if self.settings.slots else ""
        each = f" for each of {count} replicas" if count > 1 else ""
        why = ", but not in whole layers beside each GPU's own buffers" if needed * count <= free else ""
        if count > len(devices):
            why = ", and each replica needs a GPU of its own"
        return (
            f"{name} needs {size_text(needed)}{spilling} at context {context}{slots}{each}; "
            f"{describe_cards(devices)} has {size_text(free)}{why}."
        )
