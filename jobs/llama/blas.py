"""llama.cpp's BLAS backend, which multiplies large batches faster than its CPU kernels for some weights do.

scripts/install builds it for x86, as a plug-in on OpenBLAS. It expands a matrix to float32 for each product.
"""

import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import c_char_p, c_void_p
from pathlib import Path

from jobs.errors import WorkerError
from jobs.llama.build import cpu_flags
from jobs.llama.library import function, library_folder
from jobs.models.header import Header
from jobs.models.parse import Tensor

# K-quants have faster kernels in llama.cpp, as Q8_0 has on ARM and with AMX. F16 is slow to expand.
TYPES = {"Q8_0", "Q5_0", "F32"}
# llama.cpp hands it every batch from 32 tokens up, but in these the expanding outweighs the gain.
SLOW_SIZES = range(32, 96)
# ggml's threads and OpenBLAS's take turns on the same cores, so neither may spin for long.
ENVIRONMENT = {"GOMP_SPINCOUNT": "2000", "OPENBLAS_THREAD_TIMEOUT": "4"}
# Each product wakes every thread, which pays only if each gets a good part of the matrix.
_VALUES_PER_THREAD = 60_000
# The limit of its build.
_OPENBLAS_THREADS = 64


def plugin() -> Path:
    """Its name is not one that llama.cpp would load unasked."""
    return library_folder() / "libggml-openblas.so"


def most_threads(header: Header) -> int:
    """With how many threads it still helps this model on this machine; 0 if with none."""
    if not plugin().exists() or "amx_int8" in cpu_flags():
        return 0
    matrices = [each for each in header.tensors if len(each.shape) == 2 and each.name.startswith("blk.")]
    suited = [matrix for matrix in matrices if matrix.type in TYPES]
    if _values(suited) <= 0.8 * _values(matrices):
        return 0
    return min(_values(suited) // len(suited) // _VALUES_PER_THREAD, _OPENBLAS_THREADS)


def work_bytes(header: Header) -> int:
    """Room for the largest matrix that it may expand."""
    narrow = (each for each in header.tensors if len(each.shape) == 2 and each.type != "F32")
    return 4 * max((math.prod(matrix.shape) for matrix in narrow), default=0)


@contextmanager
def registered() -> Iterator[None]:
    """Contexts that are made meanwhile use it, and must be freed first."""
    backend = function("ggml_backend_load", c_void_p, c_char_p)(os.fsencode(plugin()))
    if not backend:
        raise WorkerError(
            f"{plugin()} cannot be loaded. Run scripts/install --native, or --cluster.",
            "wrong_build",
            repeats=True,
        )
    try:
        yield
    finally:
        function("ggml_backend_unload", None, c_void_p)(backend)


def _values(matrices: list[Tensor]) -> int:
    return sum(math.prod(matrix.shape) for matrix in matrices)
