"""Loads a replica as its plan says. Real loads and dry runs pass through the same code."""

import ctypes
import os
import re
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

lazy import llama_cpp

from jobs.errors import WorkerError
from jobs.llama import blas, library
from jobs.llama.allocation import Allocation, read_allocation
from jobs.llama.backends import device_names, devices_for
from jobs.models.files import ModelFiles
from jobs.planning.footprint import EXPERTS
from jobs.planning.replica import Replica

COMPLAINT = re.compile(r"(?:error loading model|failed to initialize the context|apply lora adapter): (.+)")


class LoadError(WorkerError):
    """llama.cpp refused a model, an adapter or a context."""

    def __init__(self, subject: str, log: list[str]) -> None:
        self.log = "".join(log)
        complaint = COMPLAINT.search(self.log)
        cause = complaint[1] if complaint else self.log.strip().rpartition("\n")[2]
        super().__init__(f"llama.cpp cannot load {subject}: {cause}", "bad_model", repeats=True)


class _Override(ctypes.Structure):
    """llama_model_tensor_buft_override."""

    _fields_ = (("pattern", ctypes.c_char_p), ("buffer_type", ctypes.c_void_p))


@dataclass
class Loaded:
    """Raw pointers for the binding's low-level functions."""

    model: Any
    # One for each lane.
    contexts: list[Any]
    vocab: Any
    # ggml's handles of the replica's devices. A projector belongs on the first.
    devices: list[int]
    allocation: Allocation
    owned: ExitStack

    def close(self) -> None:
        self.owned.close()


def load(
    files: ModelFiles,
    replica: Replica,
    on_progress: Callable[[float], None] = lambda _: None,
    dry: bool = False,
) -> Loaded:
    """With `dry`, nothing is read or allocated, and only the compute sizes in `allocation` are known."""
    library.start()
    devices = devices_for(replica.devices)
    parameters = model_parameters(devices, dry, files.direct_io)
    _place_layers(parameters, replica)

    def report(fraction: float, _: object) -> bool:
        on_progress(fraction)
        return True

    parameters.progress_callback = llama_cpp.llama_progress_callback(report)
    with library.captured_log() as log, ExitStack() as owned:
        if replica.blas:
            owned.enter_context(blas.registered())
        model = open_model(files, parameters)
        owned.callback(llama_cpp.llama_model_free, model)
        # Adapters allocate even in a dry run. The model frees them.
        adapters = [] if dry else [_open_adapter(model, path) for path in files.loras]
        contexts = []
        for _ in range(replica.lanes):
            contexts.append(context := open_context(model, context_parameters(replica)))
            owned.callback(llama_cpp.llama_free, context)
            if adapters:
                _apply_adapters(context, adapters)
        allocation = read_allocation("".join(log), [device_names(device) for device in devices])
        vocab = llama_cpp.llama_model_get_vocab(model)
        return Loaded(model, contexts, vocab, devices, allocation, owned.pop_all())


def load_vocabulary(files: ModelFiles) -> Any:
    """The tokenizer alone, for the life of the process. No backend starts, so CUDA stays untouched."""
    library.take_log()
    parameters = model_parameters([], dry=False)
    parameters.vocab_only = True
    return llama_cpp.llama_model_get_vocab(open_model(files, parameters))


def model_parameters(devices: list[int], dry: bool, direct_io: bool = False) -> Any:
    parameters = llama_cpp.llama_model_default_params()
    # Always a list, even an empty one: the default takes every GPU, and drops MIG slices that share a bus id.
    _point(parameters, "devices", (ctypes.c_void_p * (len(devices) + 1))(*devices))
    parameters.n_gpu_layers = 0
    parameters.no_alloc = dry
    if direct_io and not dry:
        parameters.load_mode = llama_cpp.LLAMA_LOAD_MODE_DIRECT_IO
    elif dry or devices:
        # mmap reads the whole file into the job's memory before the first upload and progress report.
        parameters.load_mode = llama_cpp.LLAMA_LOAD_MODE_NONE
    return parameters


def context_parameters(replica: Replica) -> Any:
    parameters = llama_cpp.llama_context_default_params()
    parameters.n_ctx = replica.cache_tokens
    parameters.n_batch = parameters.n_ubatch = replica.batch_tokens
    parameters.n_seq_max = replica.sequences
    parameters.n_outputs_max = replica.outputs
    parameters.n_threads = parameters.n_threads_batch = replica.threads
    parameters.type_k = parameters.type_v = getattr(llama_cpp, f"GGML_TYPE_{replica.kv_type.upper()}")
    parameters.embeddings = replica.embeddings
    parameters.kv_unified = True
    parameters.swa_full = False
    # Forced on a GPU that has no kernel for this model's heads, attention would move to the CPU unannounced.
    parameters.flash_attn_type = (
        llama_cpp.LLAMA_FLASH_ATTN_TYPE_AUTO if replica.devices else llama_cpp.LLAMA_FLASH_ATTN_TYPE_ENABLED
    )
    return parameters


def open_model(files: ModelFiles, parameters: Any) -> Any:
    paths: Any = (ctypes.c_char_p * len(files.shards))(*map(os.fsencode, files.shards))
    with library.captured_log() as log:
        if model := llama_cpp.llama_model_load_from_splits(paths, len(paths), parameters):
            return model
    raise LoadError(files.shards[0], log)


def open_context(model: Any, parameters: Any) -> Any:
    with library.captured_log() as log:
        if context := llama_cpp.llama_init_from_model(model, parameters):
            return context
    raise LoadError(f"a context of {parameters.n_ctx} tokens", log)


def _place_layers(parameters: Any, replica: Replica) -> None:
    counts = [share.layers for share in replica.devices]
    parameters.n_gpu_layers = sum(counts)
    # Whole layer counts, given as the shares, make llama.cpp place exactly those.
    parameters.tensor_split = (ctypes.c_float * llama_cpp.llama_max_devices())(*counts)
    if replica.host_expert_layers:
        layers = "|".join(map(str, range(replica.host_expert_layers)))
        host = library.function("ggml_backend_cpu_buffer_type", ctypes.c_void_p)()
        override = _Override(rf"blk\.({layers})\.{EXPERTS}".encode(), host)
        _point(parameters, "tensor_buft_overrides", (_Override * 2)(override))


def _point(parameters: Any, field: str, array: ctypes.Array[Any]) -> None:
    """The binding declares these fields as bare addresses, which keep nothing alive."""
    setattr(parameters, field, ctypes.addressof(array))
    setattr(parameters, f"_{field}", array)


def _open_adapter(model: Any, path: str) -> Any:
    with library.captured_log() as log:
        if adapter := llama_cpp.llama_adapter_lora_init(model, os.fsencode(path)):
            return adapter
    raise LoadError(path, log)


def _apply_adapters(context: Any, adapters: list[Any]) -> None:
    pointers: Any = (llama_cpp.llama_adapter_lora_p_ctypes * len(adapters))(*adapters)
    scales = (ctypes.c_float * len(adapters))(*[1.0] * len(adapters))
    llama_cpp.llama_set_adapters_lora(context, pointers, len(adapters), scales)
