"""A Python function or class as the value of a plugin's `use` setting."""

import functools
import inspect
import io
import json
import pickle
import re
import site
import sys
from collections.abc import Callable
from typing import Annotated, Any, Self

import cloudpickle
from pydantic import WrapValidator

from voxrl.utils.redaction import redact_settings
from voxrl.utils.seeding import derive_seed

_NAME_PATTERN = re.compile(r"<object .+>")


class ObjectReference(str):
    """The text `<object NAME>`, which files store, with the object itself, which workers get."""

    _load: Callable[[], Any]

    @classmethod
    def from_object(cls, plugin: Any) -> Self:
        """Return a reference to a function, a class or a callable instance."""
        name = _get_definition(plugin).__name__
        if isinstance(plugin, functools.partial):  # so that a resume detects changed arguments
            name += f" {_hash_arguments(plugin)}"
        reference = cls(f"<object {name}>")
        reference._load = lambda: plugin
        return reference

    def get_object(self) -> Any:
        """Return the object or, in a process that has received the reference, a copy."""
        return self._load()

    def __deepcopy__(self, _: Any) -> Self:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        # Deserialization is deferred to `get_object`, whose caller reports errors by settings key.
        return _restore_reference, (str(self), _serialize_object(self.get_object()))


# Pydantic would convert a subclass of `str` to `str`.
PluginReference = Annotated[
    str,
    WrapValidator(
        lambda value, handler: value if isinstance(value, ObjectReference) else handler(value)
    ),
]


def is_object_name(text: str) -> bool:
    """Return whether `text` has the format in which an `ObjectReference` is stored."""
    return bool(_NAME_PATTERN.fullmatch(text))


class _Pickler(cloudpickle.Pickler):
    def reducer_override(self, obj: Any) -> Any:
        """A function with `functools.cache` is pickled by name, which a worker cannot resolve if
        the function is in a notebook or a script."""
        if isinstance(obj, functools._lru_cache_wrapper) and obj.__module__ == "__main__":
            return _restore_cached_function, (obj.__wrapped__, obj.cache_parameters())
        return super().reducer_override(obj)


def _serialize_object(plugin: Any) -> bytes:
    """Include the code from the user's own module, which a worker may be unable to import."""
    module = sys.modules.get(_get_definition(plugin).__module__)
    file = getattr(module, "__file__", None)
    installed_prefixes = (*site.getsitepackages(), site.getusersitepackages())
    is_user_module = file and not file.startswith(installed_prefixes)
    with io.BytesIO() as stream:
        if is_user_module:
            cloudpickle.register_pickle_by_value(module)
        try:
            _Pickler(stream).dump(plugin)
        finally:
            if is_user_module:
                cloudpickle.unregister_pickle_by_value(module)
        return stream.getvalue()


def _get_definition(plugin: Any) -> Any:
    """Return the function or class that has the code of `plugin`."""
    while isinstance(plugin, functools.partial):
        plugin = plugin.func
    return plugin if inspect.isroutine(plugin) or inspect.isclass(plugin) else type(plugin)


def _hash_arguments(function: functools.partial[Any]) -> str:
    """Secrets are excluded, and a value that JSON cannot represent counts only by its type."""
    arguments = redact_settings({"rewards.options": function.keywords, "args": function.args})
    text = json.dumps(arguments, default=lambda value: type(value).__name__, skipkeys=True)
    return f"{derive_seed(text):016x}"[:8]


def _restore_reference(name: str, content: bytes) -> ObjectReference:
    reference = ObjectReference(name)
    reference._load = functools.partial(pickle.loads, content)
    return reference


def _restore_cached_function(function: Callable[..., Any], parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)
