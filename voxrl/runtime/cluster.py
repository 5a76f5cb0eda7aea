"""Connecting to a Ray cluster, or starting a local one."""

import importlib.util
import logging
import os
import secrets
import site
import sys
import tempfile
import threading
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, redirect_stdout
from pathlib import Path

from voxrl.utils.errors import VoxrlError
from voxrl.utils.process import configure_process, set_thread_count

logger = logging.getLogger("voxrl")
TOP_LEVEL_PACKAGES = (
    *("clips", "configs", "corpus", "evaluation", "launch"),
    *("learner", "policy", "rewards", "rollout", "voxrl"),
)
_INSTALLATION_ROOT = Path(__file__).resolve().parents[2]
_has_started_cluster = threading.Event()  # while `connect_to_ray` runs a local cluster


def is_local_cluster() -> bool:
    """Return whether voxrl starts Ray itself. `ray job submit` sets RAY_ADDRESS."""
    if _is_connected():
        return _has_started_cluster.is_set()
    return os.environ.get("RAY_ADDRESS", "local") == "local"


def get_resource_timeout(wait_for_resources: float) -> float:
    """Return the seconds to wait for resources: 0 on a local cluster, which cannot scale up."""
    return 0 if is_local_cluster() else wait_for_resources


def configure_ray() -> None:
    """Set Ray's environment variables for the whole process. Call this before importing Ray."""
    os.environ.update(_get_ray_variables())
    if is_local_cluster():
        os.environ.setdefault("RAY_AUTH_TOKEN", secrets.token_hex(32))


@contextmanager
def connect_to_ray() -> Iterator[None]:
    """Use this process's connection to Ray, if it has one, and leave it open.

    Otherwise connect to the cluster at RAY_ADDRESS, or start a local one, and disconnect on exit.
    """
    check_package_shadowing()
    if _is_connected():
        if sys.modules["ray"].util.client.ray.is_connected():
            raise VoxrlError(
                "Ray Client (ray://) is not supported. Run this program on a node of the cluster, "
                "for example with `ray job submit`."
            )
        yield
        return
    with ExitStack() as stack:
        import ray

        # Ray prints its notices, and the workers' output, to standard output.
        stack.enter_context(redirect_stdout(sys.stderr))
        if is_local_cluster():
            stack.enter_context(_start_local_cluster())
        else:
            stack.enter_context(_override_environment(_get_ray_variables()))
            stack.callback(ray.shutdown)
            ray.init(logging_level=logging.ERROR)
        yield


def create_offline_home(directory: Path) -> Path:
    """Prepare `directory` as the HOME of Ray's processes, and return it.

    Without ray_bootstrap_config.yaml, a head node queries the cloud providers' metadata addresses,
    even when usage statistics are disabled.
    """
    (directory / "ray_bootstrap_config.yaml").write_text("{}\n")
    return directory


def configure_worker_process(thread_count: int | None, has_gpu: bool) -> None:
    """Configure an actor's process. Call this before the worker's modules are imported."""
    if user_home := os.environ.get("VOXRL_USER_HOME"):
        os.environ["HOME"] = user_home  # where the user's model caches are
    if not has_gpu:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""  # num_gpus=0 does not hide the devices
    configure_process()
    if thread_count is not None:
        set_thread_count(thread_count)


def check_package_shadowing() -> None:
    """Raise if a user's module would shadow one of `TOP_LEVEL_PACKAGES` in Ray's workers, which
    search the working directory first."""
    for directory in {Path.cwd().resolve(), Path(sys.path[0]).resolve()} - {_INSTALLATION_ROOT}:
        if (directory / "voxrl/runtime/cluster.py").is_file():  # another copy of voxrl
            continue
        for package in TOP_LEVEL_PACKAGES:
            for file in (directory / f"{package}.py", directory / package / "__init__.py"):
                if file.is_file():
                    raise VoxrlError(f"{file} would shadow voxrl's {package!r} package. Rename it.")


def check_imports_not_shadowed() -> None:
    """Raise if this process would import a user's module as one of `TOP_LEVEL_PACKAGES`."""
    for package in TOP_LEVEL_PACKAGES:
        spec = importlib.util.find_spec(package)
        if spec and spec.origin and Path(spec.origin).resolve().parents[1] != _INSTALLATION_ROOT:
            raise VoxrlError(f"{spec.origin} shadows voxrl's {package!r} package. Rename it.")


def _is_connected() -> bool:
    return "ray" in sys.modules and sys.modules["ray"].is_initialized()


def _get_ray_variables() -> dict[str, str]:
    defaults = {"RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0", "RAY_DEDUP_LOGS": "0"}
    required = {}
    if is_local_cluster():
        required = {
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # binds to loopback, on Linux too
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_AUTH_MODE": "token",  # Other users of the machine can connect to loopback ports.
        }
    return {name: os.environ.get(name, value) for name, value in defaults.items()} | required


@contextmanager
def _start_local_cluster() -> Iterator[None]:
    """Ray reads some variables once, and a user's program may use it before or afterward."""
    import ray
    from ray._private import ray_constants
    from ray._raylet import AuthenticationTokenLoader, Config  # type: ignore[attr-defined]

    logger.info("starting a local Ray cluster")
    token_loader = AuthenticationTokenLoader.instance()
    if not token_loader.has_token(ignore_auth_mode=True):
        # It stays set, because Ray aborts the process if a thread finds no token after shutdown.
        os.environ["RAY_AUTH_TOKEN"] = secrets.token_hex(32)
        token_loader.reset_cache()
    with ExitStack() as stack:
        stack.callback(Config.initialize, "")  # reads RAY_AUTH_MODE again
        stack.enter_context(_override_environment(_get_ray_variables()))
        Config.initialize("")
        ray_home = stack.enter_context(tempfile.TemporaryDirectory(prefix="voxrl-"))
        for name in ("ENABLE_RAY_CLUSTER", "RAY_ENABLE_UV_RUN_RUNTIME_ENV"):
            stack.callback(setattr, ray_constants, name, getattr(ray_constants, name))
            setattr(ray_constants, name, False)
        _has_started_cluster.set()
        stack.callback(_has_started_cluster.clear)
        stack.callback(ray.shutdown)
        variables = {
            "HOME": str(create_offline_home(Path(ray_home))),
            "RAY_AUTH_TOKEN": token_loader.get_raw_token(),  # It may be from the user's HOME.
            "PYTHONUSERBASE": site.getuserbase(),
            "VOXRL_USER_HOME": str(Path.home()),
            "VOXRL_SCRATCH": ray_home,
        }
        with _override_environment(variables):
            ray.init("local", include_dashboard=False, logging_level=logging.ERROR)
        yield


@contextmanager
def _override_environment(variables: Mapping[str, str]) -> Iterator[None]:
    """Set `variables`, which child processes inherit, and restore the environment on exit."""
    original = dict(os.environ)
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in os.environ.keys() - original.keys():
            del os.environ[name]
        os.environ.update(original)
