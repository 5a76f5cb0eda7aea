"""A Ray placement group that can be released and requested again."""

from collections.abc import Sequence
from typing import Any

import ray
from ray.util import placement_group, placement_group_table, remove_placement_group

from voxrl.runtime.placement import Bundle


class Reservation:
    """Reserves `bundles`, on as few nodes as possible."""

    def __init__(self, bundles: Sequence[Bundle]) -> None:
        self.bundles = bundles
        self.placement_group: Any = None
        self.is_scheduled = False  # as of the last `refresh_state`
        self._is_closed = False

    def create_placement_group(self, wait_seconds: float = 0) -> None:
        """Request the resources. The request stays pending, and visible to Ray's autoscaler, until
        the nodes have them."""
        if self.placement_group is None and not self._is_closed:
            resources = [{"CPU": bundle.cpus, "GPU": bundle.gpus} for bundle in self.bundles]
            self.placement_group = placement_group(resources, strategy="PACK")
            if wait_seconds:
                self.placement_group.wait(wait_seconds)

    def remove_placement_group(self) -> None:
        """Release the resources, which also kills the actors in them."""
        if self.placement_group is not None:
            remove_placement_group(self.placement_group)
            self.placement_group, self.is_scheduled = None, False

    def close(self) -> str | None:
        """Release the resources permanently. Return the ID of the placement group, if any."""
        group_id = self.placement_group and self.placement_group.id.hex()
        self._is_closed = True
        self.remove_placement_group()
        return group_id

    def refresh_state(self) -> None:
        """Update `is_scheduled` from Ray."""
        if self.placement_group is not None:
            self.is_scheduled = placement_group_table(self.placement_group)["state"] == "CREATED"

    def format_shortage(self) -> str:
        """Return the request and the cluster's free resources, as a clause that follows a name."""
        available, total = ray.available_resources(), ray.cluster_resources()
        amounts = " and ".join(
            f"{available.get(resource, 0):g} of {total.get(resource, 0):g} {resource}s"
            for resource in ("CPU", "GPU")
        )
        cpus, gpus, _ = max(self.bundles, key=lambda bundle: bundle.cpus)
        repeats = f" for each of {len(self.bundles)} learners" if len(self.bundles) > 1 else ""
        return (
            f"needs {cpus:g} CPUs and {gpus:g} GPUs on one node{repeats}, and the cluster has "
            f"{amounts} free"
        )
