"""Detection of a worker's GPU failures: an unusable driver, no memory, or a broken CUDA context."""

import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from voxrl.utils.errors import (
    BrokenDeviceError,
    GpuOutOfMemoryError,
    VoxrlError,
    is_gpu_memory_error,
)


def check_cuda_available(worker_name: str, cpu_setting: str = "gpus=0") -> None:
    """Raise if PyTorch cannot use this process's GPU, since models would then load on the CPU."""
    import torch

    with warnings.catch_warnings(record=True) as caught_warnings:
        warnings.simplefilter("always")
        if torch.cuda.is_available():
            return
    causes = [str(warning.message).strip() for warning in caught_warnings]
    cause = causes[0] if causes else "no device was found"
    fix = (
        f"Install an NVIDIA driver that supports CUDA {torch.version.cuda}, or a PyTorch build for "
        "the installed driver"
        if torch.version.cuda
        else "Install a CUDA build of PyTorch"
    )
    raise VoxrlError(
        f"{worker_name} was given a GPU that PyTorch {torch.__version__} cannot use ({cause}). "
        f"{fix}. {cpu_setting} runs on CPUs."
    )


@contextmanager
def translate_gpu_errors(worker_name: str, memory_hint: str) -> Iterator[None]:
    """Convert an exception to `GpuOutOfMemoryError` or `BrokenDeviceError`, if it is one."""
    try:
        yield
    except Exception as error:
        if is_gpu_memory_error(error):
            summary = ". ".join(_get_first_line(error).split(". ")[:3]).rstrip(".")
            raise GpuOutOfMemoryError(
                f"{worker_name} ran out of GPU memory. {memory_hint} ({summary})"
            ) from error
        if _is_cuda_context_broken():
            raise BrokenDeviceError(
                f"{worker_name} has a broken CUDA context: {_get_first_line(error)}"
            ) from error
        raise


def _is_cuda_context_broken() -> bool:
    """After an illegal memory access or an ECC error, every later CUDA call of a process fails."""
    torch = sys.modules.get("torch")
    if not (torch and torch.cuda.is_initialized()):
        return False
    try:
        torch.cuda.current_stream().query()  # unlike `synchronize`, it cannot wait for a peer rank
    except RuntimeError:
        return True
    return False


def _get_first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]
