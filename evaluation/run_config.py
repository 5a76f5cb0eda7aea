"""config.yaml, the resolved recipe of a run."""

from typing import Any

import yaml

from voxrl.utils.storage import Storage

CONFIG_FILENAME = "config.yaml"


def read_run_config(storage: Storage) -> dict[str, Any]:
    """Return the contents of config.yaml, or {} if it is missing or is not a mapping."""
    if not storage.exists(CONFIG_FILENAME):
        return {}
    try:
        config = yaml.safe_load(storage.read(CONFIG_FILENAME))
    except yaml.YAMLError:
        return {}
    return config if isinstance(config, dict) else {}
