"""What the planner is asked for, and what it gives each worker."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Demand:
    """What the rows need, estimated from a sample. Token counts include room for the answer."""

    rows: int
    longest_tokens: int
    mean_tokens: int
    # Of `mean_tokens`: the prompt, and the part of it that all sampled rows begin with.
    mean_prompt_tokens: int
    common_tokens: int = 0
    # Samples or choices per row, each of which takes a slot.
    branches: int = 1
    embeddings: bool = False


@dataclass(frozen=True)
class DeviceShare:
    """One device's part of a replica. Adapters and a projector count as weights."""

    card: str
    layers: int
    weights_bytes: int
    kv_bytes: int
    compute_bytes: int
    free_bytes: int
    # Its place in the list of devices that the plan was made for.
    index: int = 0
    # A real device has the driver's name for it, and a UUID or an RPC server's address.
    name: str | None = None
    uuid: str | None = None
    endpoint: str | None = None

    @property
    def used_bytes(self) -> int:
        return self.weights_bytes + self.kv_bytes + self.compute_bytes


@dataclass(frozen=True)
class Replica:
    """One loaded copy of the model. Slots, sequences, cache and batch are those of each of its lanes.

    A lane's KV cache is unified: all its sequences draw on one pool of cells.
    """

    # Rows that generate at once.
    slots: int
    # llama.cpp's sequence ids: the slots, and spare ones that hold shared prefixes. At most 256.
    sequences: int
    # The most tokens that one row may take.
    context: int
    cache_tokens: int
    threads: int
    batch_tokens: int = 512
    kv_type: str = "f16"
    embeddings: bool = False
    # Large batches go to llama.cpp's BLAS backend. Only on the CPU.
    blas: bool = False
    # llama.cpp's contexts, which share the weights and run side by side.
    lanes: int = 1
    # In the order of the layers. With none, the replica runs on the CPU.
    devices: tuple[DeviceShare, ...] = ()

    # Its place among a node's replicas, which stays when it is planned again.
    index: int = 0
    # The output layer counts as one, as in llama.cpp's log.
    gpu_layers: int = 0
    total_layers: int = 0
    # The experts of this many leading layers stay in host memory.
    host_expert_layers: int = 0
    # The part of the first device's weights that is the vision projector.
    projector_bytes: int = 0
    host: DeviceShare | None = None

    @property
    def total_slots(self) -> int:
        return self.lanes * self.slots

    @property
    def total_cache_tokens(self) -> int:
        return self.lanes * self.cache_tokens

    @property
    def outputs(self) -> int:
        """The most positions with logits in one batch."""
        return self.batch_tokens if self.embeddings else min(self.batch_tokens, max(self.sequences, 32))
