"""Process-wide configuration for the actors and commands that run models."""

import ctypes
import gc
import os
import platform
import sys
import warnings

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4  # from glibc's malloc.h


def disable_onnx_telemetry() -> None:
    """Disable ONNX Runtime's telemetry. This has no effect after ONNX Runtime is imported."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")


def configure_process(keep_warning_filters: bool = False) -> None:
    """Configure library logging, hub timeouts and memory management."""
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    disable_onnx_telemetry()
    _limit_hub_timeouts()
    if not keep_warning_filters:
        warnings.simplefilter("ignore", FutureWarning)
    # Importing PyTorch and transformers creates about a million long-lived objects. Scanning
    # them repeatedly slows down short commands, so raise the garbage collection thresholds.
    # Do not skip the final collection with `gc.freeze()`: Triton's nanobind bindings would print
    # leak warnings at exit.
    gc.set_threshold(5000, 20, 1000)
    if platform.libc_ver()[0] == "glibc":
        # By default, malloc calls mmap for each large tensor, and the page faults take as long as
        # Mimi's computation. Keep freed memory on the heap for reuse.
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**29)


def set_thread_count(thread_count: int) -> None:
    """Set PyTorch's thread count, without importing it for a worker that does not use it."""
    os.environ.update(dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS"), str(thread_count)))
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(thread_count)


def _limit_hub_timeouts() -> None:
    """Clamp the hub client's timeouts, which it reads from the environment when it is imported.

    Hub mirrors recommend very large timeouts. The client passes them to poll(), which raises
    OverflowError above 2**31 ms.
    """
    for variable in ("HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT"):
        if (seconds := os.environ.get(variable, "")).isdecimal():
            os.environ[variable] = str(min(int(seconds), 2**31 // 1000 - 1))
