"""Settings and loader for plugins: functions or classes that the `use` setting selects."""

import annotationlib
import difflib
import functools
import inspect
import os
import pickle
import pkgutil
import sys
import types
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Self

from pydantic import NonNegativeFloat, PositiveFloat, model_validator

from voxrl.utils.errors import VoxrlError, format_exception
from voxrl.utils.object_reference import ObjectReference, PluginReference, is_object_name
from voxrl.utils.redaction import register_secret, register_secrets
from voxrl.utils.seeding import derive_seed
from voxrl.utils.settings import Settings

_DEFAULT_TIMEOUT_SECONDS = 600
_DEFAULT_OUTAGE_TIMEOUT_SECONDS = 900

# The `PluginSettings` keys that do not affect results, and so may change when a job resumes.
OPERATIONAL_KEYS = {
    *("option_variables", "key_variable", "key_header"),
    *("timeout", "load_timeout", "outage_timeout"),
}


class PluginLoadError(VoxrlError):
    """A plugin cannot be resolved or loaded. The message starts with the settings key to fix."""


class PluginSettings(Settings):
    """The settings section of one plugin."""

    # `FILE.py:NAME`, `MODULE:NAME`, a URL, a registered name or, from Python, a function or class;
    # by default the section's name
    use: PluginReference | None = None
    options: dict[str, Any] = {}  # keyword arguments of the function or the class's constructor
    # maps an option to the environment variable that holds its value, for secrets
    option_variables: dict[str, str] = {}
    key_variable: str | None = None  # the environment variable that holds a service's API key
    # the HTTP header for the API key; by default `Authorization: Bearer KEY`
    key_header: str | None = None
    # timeout in seconds for one call, which for a reward is one group or `batch_seconds` of audio
    timeout: PositiveFloat = _DEFAULT_TIMEOUT_SECONDS
    # timeout in seconds for loading the plugin; by default three times `timeout`, and at least 60
    load_timeout: PositiveFloat | None = None
    # timeout in seconds for retrying an unavailable service
    outage_timeout: NonNegativeFloat = _DEFAULT_OUTAGE_TIMEOUT_SECONDS

    def get_load_timeout(self) -> float:
        """Return the timeout in seconds for importing and constructing the plugin."""
        return self.load_timeout or max(3 * self.timeout, 60)

    def get_call_timeout(self) -> float:
        """Return the timeout in seconds for one call, including the retries of a service."""
        if any(is_url(getattr(self, name, None) or "") for name in ("use", "enhancer")):
            return 2 * self.timeout + self.outage_timeout
        return self.timeout

    @model_validator(mode="after")
    def _validate_api_key_settings(self) -> Self:
        if self.key_variable and not is_url(self.use or ""):
            raise ValueError(
                "key_variable needs a URL in `use`. To pass a key to a function or class, set "
                "option_variables.OPTION=VARIABLE"
            )
        if self.key_header and not self.key_variable:
            raise ValueError("key_header needs key_variable")
        return self


@dataclass(frozen=True)
class ConnectionOptions:
    """Timeouts and HTTP headers for a plugin that is a service."""

    timeout_seconds: float = _DEFAULT_TIMEOUT_SECONDS
    outage_timeout_seconds: float = _DEFAULT_OUTAGE_TIMEOUT_SECONDS
    headers: Mapping[str, str] = field(default_factory=dict, repr=False)

    @classmethod
    def from_settings(cls, key: str, settings: PluginSettings) -> Self:
        """Build the options of the section `key`, reading its API key from the environment."""
        headers = {}
        if settings.key_variable:
            api_key = _read_secret(f"{key}.key_variable", settings.key_variable)
            header = settings.key_header
            headers = {header: api_key} if header else {"Authorization": f"Bearer {api_key}"}
        return cls(settings.timeout, settings.outage_timeout, headers)


@dataclass(frozen=True)
class PluginSpec:
    """A picklable description of a plugin, from which a worker on any node can load it.

    The driver creates it, so workers need neither the user's source file nor the environment
    variables that hold secrets. A subclass adds registered names by overriding `get_registry`.
    """

    supports_urls: ClassVar[bool] = False  # a subclass that sets it must override `_instantiate`

    key: str  # the settings key of the plugin, such as `teacher`
    target: str  # `FILE.py:NAME`, `MODULE:NAME`, a URL or an `ObjectReference`
    options: dict[str, Any] = field(repr=False)
    source: bytes | None = None  # the content of FILE.py
    is_section: bool = True  # whether `key` has the subkeys `use` and `options`

    @classmethod
    def from_settings(cls, key: str, settings: PluginSettings) -> Self:
        """Resolve the settings section `key`. `use` defaults to the last component of `key`."""
        use_key = f"{key}.use"
        target = cls._resolve_target(use_key, settings.use or key.rpartition(".")[2])
        source = _read_source(use_key, target)
        options = settings.options | {
            option: _read_secret(f"{key}.option_variables.{option}", variable)
            for option, variable in settings.option_variables.items()
        }
        return cls(key, target, options, source)

    @classmethod
    def from_string(cls, key: str, use: str) -> Self:
        """Resolve the setting `key`, whose value `use` names a plugin without options."""
        target = cls._resolve_target(key, use)
        return cls(key, target, {}, _read_source(key, target), is_section=False)

    @classmethod
    def get_registry(cls) -> Mapping[str, str]:
        """Return a mapping from each registered name to its `MODULE:NAME`."""
        return {}

    def load(self) -> Any:
        """Return an instance of the plugin's class, or its function with `options` bound.

        A class takes only `options`. A function also takes one positional argument, its input.
        """
        register_secrets({"use": self.target, "options": self.options})
        try:
            return self._instantiate()
        except VoxrlError:
            raise
        except (Exception, SystemExit) as error:
            raise PluginLoadError(
                f"{self.get_subkey('use')}: the plugin failed to load: {format_exception(error)}"
            ) from error

    def check_serializable(self) -> None:
        """Raise if the plugin is a Python object that cannot be sent to a worker."""
        try:
            pickle.dumps(self)
        except Exception as error:
            raise PluginLoadError(
                f"{self.key}: {self.target} cannot be sent to a worker: {error}. Pass a class "
                "whose constructor creates that object."
            ) from error

    def get_subkey(self, name: str) -> str:
        """Return the settings key that holds the plugin's `name`, which is `use` or `options`."""
        return f"{self.key}.{name}" if self.is_section else self.key

    @classmethod
    def _resolve_target(cls, key: str, use: str) -> str:
        """Return `use`, or its entry in the registry if it is a registered name."""
        last_format = "a URL" if cls.supports_urls else "a registered name"
        formats = f"FILE.py:NAME, MODULE:NAME or {last_format}"
        if is_url(use) and not cls.supports_urls:
            raise PluginLoadError(f"{key}: a URL is not supported. Set it to {formats}.")
        if ":" in use or isinstance(use, ObjectReference):
            return use
        if is_object_name(use):
            raise PluginLoadError(
                f"{key} was the Python object {use}, which voxrl does not store. Pass it again "
                f"from Python, or set it to {formats}."
            )
        registry = cls.get_registry()
        if use not in registry:
            matches = difflib.get_close_matches(use, registry, n=1)
            hint = f"Did you mean {matches[0]}?" if matches else f"Set it to {formats}."
            raise PluginLoadError(f"{key}: {use!r} is not a registered name. {hint}")
        return registry[use]

    def _instantiate(self) -> Any:
        plugin = self._import_target()
        if not isinstance(plugin, type):
            self._validate_signature(plugin, "input")
            # An instance keeps its other attributes, such as a reward's `differentiable`.
            is_bare_object = isinstance(self.target, ObjectReference) and not self.options
            return plugin if is_bare_object else functools.partial(plugin, **self.options)
        self._validate_signature(plugin)
        try:
            return plugin(**self.options)
        except PluginLoadError as error:  # from a nested plugin, which `options` configures
            raise PluginLoadError(f"{self.get_subkey('options')}: {error}") from error

    def _import_target(self) -> Any:
        if isinstance(self.target, ObjectReference):
            return self.target.get_object()
        path = parse_plugin_path(self.target)
        if path is None or self.source is None:
            return pkgutil.resolve_name(self.target)
        # The module name is unique, so that the file cannot shadow a package of the same name.
        module = types.ModuleType(f"voxrl_plugin_{derive_seed(str(path))}")
        module.__file__ = str(path)
        sys.modules[module.__name__] = module
        sys.path.append(str(path.parent))  # for sibling modules, on the nodes that have them
        exec(compile(self.source, path, "exec"), module.__dict__)
        return getattr(module, self.target.rpartition(":")[2])

    def _validate_signature(self, plugin: Any, *arguments: Any) -> None:
        # Annotations are not evaluated, because they may use imports under `TYPE_CHECKING`.
        signature = inspect.signature(plugin, annotation_format=annotationlib.Format.STRING)
        try:
            signature.bind(*arguments, **self.options)
        except TypeError as error:
            parameters = signature.format(quote_annotation_strings=False)
            raise PluginLoadError(
                f"{self.get_subkey('options')}: {error}. {self.target} takes {parameters}."
            ) from error


def parse_plugin_path(use: str) -> Path | None:
    """Return the path in `FILE.py:NAME`, or None if `use` has another format."""
    location = use.rpartition(":")[0]
    return Path(location) if location.endswith(".py") and not is_url(use) else None


def resolve_plugin_path(use: str) -> str:
    """Return `use`, with the path made absolute if it has the format `FILE.py:NAME`."""
    path = parse_plugin_path(use)
    return f"{path.expanduser().resolve()}:{use.rpartition(':')[2]}" if path else use


def is_url(use: str) -> bool:
    """Return whether `use` is an HTTP or HTTPS URL."""
    return use.startswith(("http://", "https://"))


def _read_source(key: str, target: str) -> bytes | None:
    if (path := parse_plugin_path(target)) is None:
        return None
    if not path.is_file():
        raise PluginLoadError(f"{key}: there is no file {path}. Check the path.")
    try:
        return path.read_bytes()
    except OSError as error:
        raise PluginLoadError(f"{key}: cannot read {path}: {error.strerror}.") from error


def _read_secret(key: str, variable: str) -> str:
    """Return the value of the environment variable `variable`, and register it for redaction."""
    if not (secret := os.environ.get(variable, "").strip()):
        # The message omits `variable`, because the user may have set `key` to the secret itself.
        raise PluginLoadError(
            f"{key} names an environment variable that is not set. Export the variable, and set "
            f"{key} to its name, not to its value."
        )
    return register_secret(secret)
