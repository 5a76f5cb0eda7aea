"""Running a batched model on many items: in large batches on a GPU, and one by one on a CPU."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence

import torch

from voxrl.utils.threads import map_in_threads


def prefers_batches() -> bool:
    """Return whether a batch is faster than its items. On a CPU it would not fit in the cache."""
    return torch.cuda.is_available()


def map_batches[Item, Result](
    function: Callable[[Sequence[Item]], Iterable[Result]],
    items: Sequence[Item],
    get_key: Callable[[Item], Hashable],
    max_size: int,
) -> list[Result]:
    """Return a result for each item, from `function`, which maps a batch to its items' results.

    A batch has at most `max_size` items, whose keys are equal, so that none needs padding.
    """
    indices_by_key: dict[Hashable, list[int]] = defaultdict(list)
    for index, item in enumerate(items):
        indices_by_key[get_key(item)].append(index)
    batches = [
        batch
        for indices in indices_by_key.values()
        for batch in itertools.batched(indices, max_size if prefers_batches() else 1, strict=False)
    ]

    def run_batch(indices: Sequence[int]) -> dict[int, Result]:
        return dict(zip(indices, function([items[index] for index in indices]), strict=True))

    # The threads run without autograd.
    outputs = (
        map(run_batch, batches) if torch.is_grad_enabled() else map_in_threads(run_batch, batches)
    )
    results = {index: result for output in outputs for index, result in output.items()}
    return [results[index] for index in range(len(items))]
