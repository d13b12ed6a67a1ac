"""What this machine can run. The launcher asks too, so torch is imported only where there is an NVIDIA driver."""

import ctypes
from pathlib import Path


def cpu_kernels() -> list[str]:
    """The compiled variants that this processor can run, best first. Empty if the extension is not built."""
    try:
        from baton.engine._kernels import variants
    except ImportError:
        return []
    return variants()


def gpu_memory_bytes() -> list[int]:
    """The total memory of each CUDA device that torch can use."""
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return []
    import torch

    if not torch.cuda.is_available():
        return []
    return [torch.cuda.get_device_properties(index).total_memory for index in range(torch.cuda.device_count())]


def fastest_dtype(device: str) -> str:
    """bfloat16 where the device multiplies it in hardware. Elsewhere it is several times slower than float32."""
    if device.startswith("cuda") or _cpu_flags() & {"avx512_bf16", "amx_bf16"}:
        return "bfloat16"
    return "float32"


def _cpu_flags() -> set[str]:
    try:
        with Path("/proc/cpuinfo").open() as lines:
            return next((set(line.split()) for line in lines if line.startswith("flags")), set())
    except OSError:
        return set()
