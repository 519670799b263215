"""A model's footprints, from its header and from dry runs, with allowances for what only a GPU needs."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import replace

from jobs.llama import blas
from jobs.llama.dry_run import DryModel, ProjectorSizes, measure_projector
from jobs.llama.loading import context_parameters
from jobs.models.files import ModelFiles
from jobs.models.header import Header, read_file_header, read_header
from jobs.planning.footprint import Footprint, Weights, by_layer, weigh
from jobs.planning.replica import Replica

# With pipeline parallelism each device keeps this many copies of a batch's inputs.
PIPELINE_COPIES = 4
# Bytes that a value takes. CUDA's attention kernels may expand one layer's quantised cache to f16.
KV_TYPES = {"f16": 2.0, "f32": 4.0, "q8_0": 34 / 32, "q4_0": 18 / 32}


class ModelSizes:
    def __init__(self, files: ModelFiles, header: Header, dry: DryModel) -> None:
        projector = _projector(files.mmproj) if files.mmproj else ProjectorSizes()
        self.name = files.name
        self.trained_context = header.trained_context
        self.sequences_cost_memory = dry.sequences_cost_memory
        self.least_batch_tokens = projector.least_batch_tokens
        self.weights = _weights(files, header, dry.unused_tensors, projector.bytes)
        self.blas_threads = blas.most_threads(header)
        self._blas_bytes = blas.work_bytes(header)
        self._header = header
        self._dry = dry
        self._known: dict[tuple[object, ...], Footprint] = {}

    def footprint(self, replica: Replica) -> Footprint:
        """Only the replica's cache and batch matter here, not its devices."""
        key = (
            replica.cache_tokens,
            replica.sequences,
            replica.batch_tokens,
            replica.kv_type,
            replica.embeddings,
        )
        if key not in self._known:
            self._known[key] = self._measure(replica)
        known = self._known[key]
        return replace(known, host_compute_bytes=known.host_compute_bytes + replica.blas * self._blas_bytes)

    def _measure(self, replica: Replica) -> Footprint:
        measured = self._dry.measure(context_parameters(replica))
        kv = by_layer(measured.kv, self._header.layers)
        value_bytes = KV_TYPES[replica.kv_type]
        expanded_bytes = 0 if replica.kv_type == "f16" else round(max(kv) * 2 / value_bytes)
        # A batch's inputs: the f16 attention mask, and one f32 activation for each token.
        width = self._header.value("embedding_length", 0)
        input_bytes = replica.batch_tokens * (2 * replica.cache_tokens + 4 * width)
        # llama.cpp's logits, and the engine's working copy.
        logits_bytes = 0 if replica.embeddings else 2 * 4 * replica.outputs * self._header.vocabulary_size
        return Footprint(
            self.weights,
            kv,
            compute_bytes=measured.compute_bytes + expanded_bytes,
            split_bytes=PIPELINE_COPIES * input_bytes,
            host_compute_bytes=logits_bytes + input_bytes,
        )


@contextmanager
def open_sizes(files: ModelFiles) -> Iterator[ModelSizes]:
    header = read_header(files)
    with closing(DryModel(files, header)) as dry:
        yield ModelSizes(files, header, dry)


def _weights(files: ModelFiles, header: Header, unused: frozenset[str], projector_bytes: int) -> Weights:
    tensors = {tensor.name: tensor for tensor in header.tensors if tensor.name not in unused}
    adapters = [tensor for path in files.loras for tensor in read_file_header(path).tensors]
    # A model that generates but has no output matrix uses its input table as one.
    tied = header.value("attention.causal", True) and "output.weight" not in tensors
    table = tensors.get("token_embd.weight")
    return weigh(
        [*tensors.values(), *adapters], header.layers, table.bytes if tied and table else 0, projector_bytes
    )


def _projector(path: str) -> ProjectorSizes:
    measured = measure_projector(path)
    # The measurement knows only the parts that mtmd recognises.
    tensor_bytes = sum(tensor.bytes for tensor in read_file_header(path).tensors)
    return ProjectorSizes(max(measured.bytes, tensor_bytes), measured.least_batch_tokens)
