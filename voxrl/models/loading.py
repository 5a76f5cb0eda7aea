"""Loading of pretrained models, with load failures converted to `VoxrlError`."""

import pickle
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from cachetools import TTLCache
from huggingface_hub import (
    constants,
    get_session,
    hf_hub_download,
    snapshot_download,
    try_to_load_from_cache,
)
from huggingface_hub.errors import GatedRepoError, HfHubHTTPError
from huggingface_hub.utils import httpx

from voxrl.utils.errors import VoxrlError

_MODEL_FILENAMES = ("config.json", "model.safetensors")
_SAFE_FILE_PATTERNS = ("*.json", "*.safetensors", "*.txt", "*.model", "*.yaml", "policy.py")
_PROBE_TIMEOUT_SECONDS = 3
# A command loads several models in sequence. With this cache, only the first probe can time out.
_unreachable_endpoints: TTLCache[str, bool] = TTLCache(maxsize=1, ttl=60)
_offline_lock = threading.RLock()
# Training checkpoints often store the learning rate as a NumPy scalar. Its module is `numpy.core`
# in NumPy 1 and `numpy._core` in NumPy 2.
_NUMPY_SAFE_GLOBALS: list[Any] = [
    *(
        (np.float64(0).__reduce__()[0], f"numpy.{module}.multiarray.scalar")
        for module in ("core", "_core")
    ),
    *(np.dtype, np.dtypes.Float64DType),
]


def get_default_device() -> torch.device:
    """Return the CUDA device if one is available, and otherwise the CPU."""
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def _is_hub_reachable() -> bool:
    if constants.ENDPOINT in _unreachable_endpoints:
        return False
    with suppress(OSError, httpx.TransportError):
        response = get_session().head(constants.ENDPOINT, timeout=_PROBE_TIMEOUT_SECONDS)
        if not response.is_server_error:
            return True
    _unreachable_endpoints[constants.ENDPOINT] = True
    return False


def _should_load_offline(name: str) -> bool:
    """Return whether `name` is a cached Hub model and the Hub is unreachable.

    In that case, huggingface_hub would retry the request for each optional file that is missing
    from the cache, for several minutes in total.
    """
    if constants.HF_HUB_OFFLINE or Path(name).exists():
        return False
    is_cached = isinstance(try_to_load_from_cache(name, _MODEL_FILENAMES[0]), str)
    return is_cached and not _is_hub_reachable()


@contextmanager
def _enable_offline_mode() -> Iterator[None]:
    with _offline_lock:
        was_offline, constants.HF_HUB_OFFLINE = constants.HF_HUB_OFFLINE, True
        try:
            yield
        finally:
            constants.HF_HUB_OFFLINE = was_offline


@contextmanager
def wrap_load_errors(name: str) -> Iterator[None]:
    """Convert errors from loading the model `name` to `VoxrlError`.

    If the model is cached and the Hub is unreachable, also enable offline mode within the context.
    """
    try:
        with _enable_offline_mode() if _should_load_offline(name) else nullcontext():
            yield
    except (OSError, ValueError, HfHubHTTPError) as error:
        _unreachable_endpoints.clear()  # The cache may be incomplete, so a retry must probe again.
        cause = str(error).strip().splitlines()[0]
        raise VoxrlError(
            f"cannot load the model {name!r}: {_suggest_fix(name, error)}. ({cause})"
        ) from error


def _suggest_fix(name: str, error: BaseException | None) -> str:
    """transformers and huggingface_hub raise other exceptions from the Hub's response."""
    while error and not isinstance(error, HfHubHTTPError):
        error = error.__cause__
    token_fix = "set HF_TOKEN, on every node, to an access token"
    if isinstance(error, GatedRepoError):
        return f"it is gated. Request access at https://huggingface.co/{name}, and {token_fix}"
    if isinstance(error, HfHubHTTPError) and error.response.status_code in (401, 403):
        return f"check the name or path. For a private or gated model, {token_fix}"
    return "check the name or path, and the network"


def resolve_model_directory(name: str) -> Path:
    """Return `name` if it is a directory, or else the directory of its download from the Hub.

    Only the configuration and the weights are downloaded.
    """
    if Path(name).is_dir():
        return Path(name)
    with wrap_load_errors(name):
        paths = [hf_hub_download(name, filename) for filename in _MODEL_FILENAMES]
    return Path(paths[0]).parent


def download_repository(name: str, patterns: Sequence[str] = _SAFE_FILE_PATTERNS) -> Path:
    """Return `name` if it is a directory, or else a download of its files that match `patterns`.

    The default excludes pickles, and all code but a voxrl policy's own file.
    """
    if Path(name).is_dir():
        return Path(name)
    with wrap_load_errors(name):
        return Path(snapshot_download(name, allow_patterns=list(patterns)))


def load_frozen_model(
    model_class: Any, name: str, device: torch.device, dtype: torch.dtype = torch.float32
) -> Any:
    """Load a frozen transformers model. Raise if the checkpoint lacks any weight."""
    import transformers

    transformers.logging.disable_progress_bar()
    with wrap_load_errors(name):
        # Without `use_kernels=False`, transformers may download and run kernels from the Hub.
        model, loading_info = model_class.from_pretrained(
            name, dtype=dtype, output_loading_info=True, use_kernels=False
        )
    if missing_keys := sorted(loading_info["missing_keys"]):
        raise VoxrlError(
            f"{name!r} is not a {model_class.__name__}: the weight {missing_keys[0]} is missing"
        )
    return model.to(device).eval().requires_grad_(False)


def load_tensors(path: Path) -> dict[str, Any]:
    """Load the tensors and primitive values of a `.pt` file, without executing pickled code."""
    try:
        with wrap_load_errors(str(path)), torch.serialization.safe_globals(_NUMPY_SAFE_GLOBALS):
            return torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise VoxrlError(
            f"{path}: contains pickled Python objects, which could execute code. If you trust the "
            "file, load it with `torch.load` and save only its tensors."
        ) from error
