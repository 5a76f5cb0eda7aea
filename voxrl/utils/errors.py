"""The base class of user-facing errors, GPU errors, and exception formatting."""

import traceback

# From PyTorch's allocator, the CUDA runtime, NCCL, cuBLAS and cuDNN.
_GPU_MEMORY_PATTERNS = (
    *("CUDA out of memory", "CUDA error: out of memory", "Cuda failure 2 'out of memory'"),
    "_STATUS_ALLOC_FAILED",
)


class VoxrlError(Exception):
    """An error that the user can fix. The command line prints its message without a traceback."""


class GpuOutOfMemoryError(VoxrlError):
    """A worker could not allocate GPU memory. The message names the settings to lower."""


class BrokenDeviceError(Exception):
    """A worker's CUDA context is unusable, so its process must be replaced."""


def is_gpu_memory_error(error: BaseException) -> bool:
    """Return whether `error` is a failed allocation on a GPU."""
    return isinstance(error, RuntimeError) and any(
        pattern in str(error) for pattern in _GPU_MEMORY_PATTERNS
    )


def format_exception(error: BaseException) -> str:
    """Return the type and message of `error`, with the file and line that raised it."""
    frame = traceback.extract_tb(error.__traceback__)[-1]
    return f"{type(error).__name__}: {error} ({frame.filename}, line {frame.lineno})"
