"""The memory that one replica takes, layer by layer."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from jobs.models.parse import Tensor

EXPERTS = r"ffn_(up|down|gate|gate_up)_(ch)?exps"
LAYER_TENSOR = re.compile(rf"(?:enc\.|dec\.)?blk\.(\d+)\.({EXPERTS})?")
# llama.cpp keeps its lookup tables in host memory.
INPUT_TENSORS = {"token_embd", "position_embd", "token_types", "per_layer_token_embd", "value_embd"}


@dataclass(frozen=True)
class Weights:
    """Bytes. The last of the layers is the output layer."""

    layers: tuple[int, ...]
    # The part of each layer that `spill=experts` may keep on the host.
    experts: tuple[int, ...]
    input_bytes: int = 0
    # A second copy of the input table, which exists only while the output layer is on a device.
    tied_bytes: int = 0
    projector_bytes: int = 0


@dataclass(frozen=True)
class Footprint:
    """Bytes, for one size of cache and batch."""

    weights: Weights
    # Recurrent state included.
    kv: tuple[int, ...]
    # What every device needs to compute, and what it needs besides when the model is split.
    compute_bytes: int
    split_bytes: int = 0
    host_compute_bytes: int = 0

    @property
    def layers(self) -> int:
        return len(self.kv)

    def with_lanes(self, lanes: int) -> Footprint:
        buffers = self.compute_bytes, self.split_bytes, self.host_compute_bytes
        kv = tuple(lanes * size for size in self.kv)
        return Footprint(self.weights, kv, *(lanes * size for size in buffers))


def weigh(tensors: Iterable[Tensor], layers: int, tied_bytes: int = 0, projector_bytes: int = 0) -> Weights:
    """Sort a model's and its adapters' tensors into `layers` layers and an output layer."""
    sizes, experts, input_bytes = [0] * layers + [tied_bytes], [0] * (layers + 1), 0
    for tensor in tensors:
        if tensor.name.partition(".")[0] in INPUT_TENSORS:
            input_bytes += tensor.bytes
        elif (found := LAYER_TENSOR.match(tensor.name)) and int(found[1]) < layers:
            sizes[int(found[1])] += tensor.bytes
            experts[int(found[1])] += tensor.bytes if found[2] else 0
        else:
            sizes[layers] += tensor.bytes
    return Weights(tuple(sizes), tuple(experts), input_bytes, tied_bytes, projector_bytes)


def by_layer(sizes: Mapping[int, int], layers: int) -> tuple[int, ...]:
    return tuple(sizes.get(layer, 0) for layer in range(layers + 1))
