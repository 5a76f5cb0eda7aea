"""Batches of groups that have different lengths, padded at the end."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from policy.solver import StepCallback

type GroupShapes = Sequence[Sequence[int]]  # the clips and the frames of each group


def concatenate_padded(tensors: Sequence[Tensor], frame_count: int) -> Tensor:
    """Pad each [clips, frames, ...] tensor to `frame_count` frames, and concatenate them."""
    return torch.cat(
        [functional.pad(x, (*(0, 0) * (x.ndim - 2), 0, frame_count - x.shape[1])) for x in tensors]
    )


def split_padded(tensor: Tensor, shapes: GroupShapes) -> list[Tensor]:
    """Invert `concatenate_padded`."""
    groups = tensor.split([clip_count for clip_count, _ in shapes])
    return [group[:, :frame_count] for group, (_, frame_count) in zip(groups, shapes, strict=True)]


def call_for_each_group(
    callbacks: Sequence[StepCallback | None],
    shapes: GroupShapes,
    step: int,
    latents: Tensor,
    next_latents: Tensor,
) -> Tensor:
    """Call each callback on its group's rows, without their padding."""
    groups = zip(
        callbacks, split_padded(latents, shapes), split_padded(next_latents, shapes), strict=True
    )
    results = [
        on_step(step, before, after) if on_step else after for on_step, before, after in groups
    ]
    return concatenate_padded(results, latents.shape[1])
