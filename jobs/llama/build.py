"""Whether the installed llama.cpp suits this machine."""

import ctypes
import platform
from pathlib import Path

from jobs.errors import WorkerError
from jobs.llama.library import library_folder

CPU_INFO = Path("/proc/cpuinfo")
# ggml's names for instruction sets, and the kernel's.
INSTRUCTION_SETS = {
    "avx": "avx",
    "avx2": "avx2",
    "avx_vnni": "avx_vnni",
    "f16c": "f16c",
    "fma": "fma",
    "bmi2": "bmi2",
    "avx512": "avx512f",
    "avx512_vbmi": "avx512vbmi",
    "avx512_vnni": "avx512_vnni",
    "avx512_bf16": "avx512_bf16",
    "amx_int8": "amx_int8",
}


def cpu_flags() -> list[str]:
    """An x86 CPU's instruction sets. Others have none under this name."""
    with CPU_INFO.open() as lines:
        return next((line for line in lines if line.startswith("flags")), "").split()


def check_instructions() -> None:
    """Raise before a build for another CPU runs its first kernel. A portable build picks its own variant."""
    library = library_folder() / "libggml-cpu.so"
    if platform.machine() != "x86_64" or not library.exists():
        return
    flags, built = cpu_flags(), ctypes.CDLL(library)
    needed = [flag for name, flag in INSTRUCTION_SETS.items() if built[f"ggml_cpu_has_{name}"]()]
    if missing := [flag for flag in needed if flag not in flags]:
        raise illegal_instruction(missing)


def illegal_instruction(missing: list[str] | None = None) -> WorkerError:
    """Also the error for a process that ran llama.cpp and died of SIGILL."""
    evidence = f"lacks {', '.join(missing)}" if missing else "met an illegal instruction (SIGILL)"
    return WorkerError(
        f"llama.cpp was built for another CPU: {platform.node()} {evidence}. "
        "Build it for every CPU with: scripts/install --cluster CARD",
        "wrong_build",
        repeats=True,
    )


def has_cuda() -> bool:
    return (library_folder() / "libggml-cuda.so").exists()


def cuda_load_error() -> str | None:
    """Why the CUDA backend cannot load, which llama.cpp passes over in silence."""
    try:
        ctypes.CDLL(library_folder() / "libggml-cuda.so")
    except OSError as error:
        return str(error)
    return None


def cpu_only(cards: list[str]) -> WorkerError:
    return WorkerError(
        "This job is for GPUs, but llama.cpp was built without CUDA. Build it with: "
        f"scripts/install --cluster {','.join(dict.fromkeys(cards))} (or choose the CPU with gpus=cpu)",
        "wrong_build",
        repeats=True,
    )
