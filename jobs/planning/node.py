"""The plan on the node: made for the real devices, held to in the load, and mended if that fails."""

import threading
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace

from jobs.errors import UsageError, WorkerError
from jobs.llama import build, probe
from jobs.llama.allocation import Allocation, Shortage, read_shortage
from jobs.models.files import ModelFiles
from jobs.planning.batch import CACHE_STEP
from jobs.planning.bisection import greatest
from jobs.planning.comparison import compare
from jobs.planning.device import Device
from jobs.planning.discovery import local_devices
from jobs.planning.display import summary
from jobs.planning.fitting import Fitting, Node
from jobs.planning.plan import CPU_REPLICA_BYTES, size_text
from jobs.planning.planner import local_node, plan_on
from jobs.planning.replica import Demand, DeviceShare, Replica
from jobs.planning.sizes import open_sizes
from jobs.settings import Settings

MAX_FAILURES = 6
MAX_DRY_RUNS = 4
TIGHT_SHARE = 0.5
# The shares of a failed allocation to try next: a long step, or a shorter one if nothing fits after that.
RETREATS = (0.8, 0.9, 0.97)


def check_build(settings: Settings) -> list[Device]:
    """Raise a WorkerError unless llama.cpp can use this node's CPU and the devices returned."""
    build.check_instructions()
    return local_devices(settings)


class NodePlan:
    """Each replica's thread may call this at any time."""

    def __init__(
        self, settings: Settings, files: ModelFiles, demand: Demand, log: Callable[[str], None]
    ) -> None:
        self._settings, self._files, self._log = settings, files, log
        self._node = local_node(check_build(settings))
        self._lock = threading.Lock()
        self._failures = Counter[int]()
        # The longest row that a replica could ever take, once one has been too long.
        self._ceilings: dict[int, int] = {}
        self.replicas = self._first_plan(demand)
        self._demands = [demand] * len(self.replicas)
        # Replicas share the host's memory evenly. A failed allocation lowers a replica's part.
        self._host_bytes = [replica.host.free_bytes if replica.host else 0 for replica in self.replicas]
        for replica in self.replicas:
            log(f"Replica {replica.index}: {summary(replica)}")

    def child_environment(self, replica: Replica) -> dict[str, str]:
        """Variables to set on top of this process's own."""
        return probe.child_environment(replica)

    def check(self, replica: Replica, allocation: Allocation) -> None:
        """Log what each device got, and raise if llama.cpp left part of it to the CPU."""
        compare(replica, allocation, self._log)

    def after_failure(self, replica: Replica, llama_log: str) -> Replica | None:
        """A smaller plan, if the log of the replica's last child shows a lack of memory.

        Raises a WorkerError when nothing smaller fits, or after too many tries.
        """
        shortage = read_shortage(llama_log, replica.devices)
        if shortage is None:
            return None
        share, refused_bytes = _refused(replica, shortage)
        place = "The host" if share is replica.host else f"GPU {share.index} ({share.card})"
        fault = f"{place} could not hold {size_text(refused_bytes)}"
        with self._lock:
            self._failures[replica.index] += 1
            for retreat in RETREATS if self._failures[replica.index] <= MAX_FAILURES else ():
                if share is replica.host:
                    self._host_bytes[replica.index] = CPU_REPLICA_BYTES + round(retreat * refused_bytes)
                else:
                    self._limit(share.index, round(retreat * refused_bytes))
                with self._fitting(replica) as fitting:
                    if not fitting.obstacle():
                        return self._adopt(fitting, replica, fault)
        raise WorkerError(
            f"{fault}, though the plan had room for it, and no smaller plan is left to try. "
            "Another program may be using the memory. Use more GPUs, a lower context, or spill=layers.",
            "out_of_memory",
            repeats=True,
        )

    def narrowed(self, replica: Replica) -> Replica:
        """One of several lanes, or else half the slots."""
        slots = replica.slots if replica.lanes > 1 else replica.slots // 2
        with self._lock, self._fitting(replica) as fitting:
            narrower = replace(fitting, settings=replace(fitting.settings, slots=slots))
            return self._adopt(narrower, replica, "So many rows at once may be the cause")

    def grown(self, replica: Replica, tokens: int) -> Replica | None:
        """A plan for a row of this length, if the context is automatic and the model and memory allow it."""
        if self._settings.context.tokens is not None or tokens > self._ceilings.get(replica.index, tokens):
            return None
        with self._lock, self._fitting(replica) as fitting:

            def with_steps(steps: int) -> Fitting | None:
                longer = replace(fitting, demand=replace(fitting.demand, longest_tokens=steps * CACHE_STEP))
                return None if longer.obstacle() else longer

            # Half as much again, since every growth costs a load.
            longest = greatest(with_steps, 1, tokens * 3 // 2 // CACHE_STEP + 1)
            if longest and longest.batching.needed_context >= tokens:
                self._demands[replica.index] = replace(longest.demand, longest_tokens=tokens)
                return self._adopt(longest, replica, f"A row needs {tokens} tokens")
            self._ceilings[replica.index] = longest.batching.needed_context if longest else 0
        return None

    def _first_plan(self, demand: Demand) -> list[Replica]:
        for _ in range(MAX_DRY_RUNS):
            try:
                planned = plan_on(self._node, self._settings, self._files, demand).require_fit().replicas
            except UsageError as error:
                raise WorkerError(str(error), "does_not_fit", repeats=True) from None
            if not any(map(self._is_tight, _shares(planned))):
                return list(planned)
            with ThreadPoolExecutor() as pool:
                measured = list(pool.map(self._dry_run, planned))
            if not sum(map(self._learn, _shares(planned), _shares(measured), strict=True)):
                break
        return measured

    def _is_tight(self, share: DeviceShare) -> bool:
        """A dry run takes a start of CUDA, and is worth it only if it might find the device overfull."""
        return share.used_bytes > TIGHT_SHARE * self._node.devices[share.index].room_bytes

    def _dry_run(self, replica: Replica) -> Replica:
        """The replica with its compute buffers as the real devices would size them."""
        pairs = zip(replica.devices, probe.dry_run(self._files, replica).devices, strict=True)
        shares = (replace(share, compute_bytes=actual.compute_bytes) for share, actual in pairs)
        return replace(replica, devices=tuple(shares))

    def _learn(self, planned: DeviceShare, measured: DeviceShare) -> bool:
        """Whether the dry run overfilled the device, whose room is then lowered by the planner's error."""
        device = replace(self._node.devices[planned.index], lost_bytes=0)
        if measured.used_bytes <= device.room_bytes:
            return False
        error_bytes = measured.compute_bytes - planned.compute_bytes
        self._limit(device.index, device.room_bytes - error_bytes)
        self._log(f"GPU {device.index} needs {size_text(error_bytes)} more to compute. Planning again.")
        return True

    def _limit(self, index: int, room_bytes: int) -> None:
        device = self._node.devices[index]
        lost_bytes = device.lost_bytes + device.room_bytes - room_bytes
        self._node.devices[index] = replace(device, lost_bytes=lost_bytes)

    @contextmanager
    def _fitting(self, replica: Replica) -> Iterator[Fitting]:
        """For one replica, on its own devices and any that are idle, with no more slots than it has."""
        others = {share.index for share in _shares(self.replicas)} - {
            share.index for share in replica.devices
        }
        devices = [device for device in self._node.devices if device.index not in others]
        demand = self._demands[replica.index]
        demand = replace(demand, rows=max(replica.total_slots // demand.branches, 1))
        slots = replica.slots if self._settings.slots else None
        settings = replace(self._settings, workers=1, replicas=1, threads=replica.threads, slots=slots)
        with open_sizes(self._files) as sizes:
            yield Fitting(settings, sizes, demand, Node(devices, None, self._host_bytes[replica.index]))

    def _adopt(self, fitting: Fitting, replica: Replica, why: str) -> Replica:
        self.replicas[replica.index] = changed = replace(fitting.replicas()[0], index=replica.index)
        self._log(f"{why}. Loading again: {summary(changed)}")
        return changed


def _shares(replicas: list[Replica] | tuple[Replica, ...]) -> list[DeviceShare]:
    return [share for replica in replicas for share in replica.devices]


def _refused(replica: Replica, shortage: Shortage) -> tuple[DeviceShare, int]:
    """The device, and how much it had been asked for: weights come first, then the cache, then compute."""
    share = replica.host if shortage.device is None else replica.devices[shortage.device]
    assert share is not None
    asked = {"weights": share.weights_bytes, "kv": share.weights_bytes + share.kv_bytes}
    return share, asked.get(shortage.part, share.used_bytes)
