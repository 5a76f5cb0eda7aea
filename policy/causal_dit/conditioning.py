"""The text and duration condition of CausalDiT, before and after the text stream."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn.functional import pad
from torch.nn.utils.rnn import pad_sequence

UNKNOWN_DURATION = 0.0


@dataclass(frozen=True)
class TextCondition:
    """The prompt embeddings and durations of a batch."""

    text: Tensor  # [batch, tokens, features]
    text_mask: Tensor  # [batch, tokens], False on padding
    duration: Tensor  # [batch], in seconds, or UNKNOWN_DURATION

    @staticmethod
    def from_embeddings(
        prompt_embeds: Sequence[Tensor], durations: Sequence[float]
    ) -> TextCondition:
        """Pad and stack embeddings of shape [tokens, features]."""
        text = pad_sequence(list(prompt_embeds), batch_first=True).float()
        device = text.device
        lengths = torch.tensor([len(embeds) for embeds in prompt_embeds], device=device)
        mask = torch.arange(text.shape[1], device=device) < lengths[:, None]
        return TextCondition(text, mask, torch.tensor(durations, dtype=torch.float, device=device))


@dataclass(frozen=True)
class EncodedCondition:
    """The output of the text stream. It is the same for all solver steps, so it is reused."""

    keys: list[Tensor]  # [batch, heads, tokens, head_dim] for each joint block
    values: list[Tensor]  # [batch, heads, tokens, head_dim] for each joint block
    text_mask: Tensor  # [batch, tokens], False on padding
    pooled_embedding: Tensor  # [batch, width]: the pooled text and the duration
    # [batch]: each row's audio frames, after which is padding that no frame attends to
    frame_counts: Tensor

    def repeat_interleave(self, repeats: int) -> EncodedCondition:
        """Repeat each batch row `repeats` times consecutively."""
        return self._map_tensors(lambda tensor: tensor.repeat_interleave(repeats, 0))

    def expand_to_clips(
        self, clip_counts: Sequence[int], frame_counts: Sequence[int]
    ) -> EncodedCondition:
        """Repeat row i for `clip_counts[i]` clips, each of which has `frame_counts[i]` frames."""
        device = self.text_mask.device
        rows = torch.repeat_interleave(torch.tensor(clip_counts)).to(device)
        limited = replace(self, frame_counts=torch.tensor(frame_counts, device=device))
        return limited._map_tensors(lambda tensor: tensor.index_select(0, rows))

    def slice_batch(self, batch_size: int) -> EncodedCondition:
        """Return a view of the first `batch_size` rows."""
        return self._map_tensors(lambda tensor: tensor[:batch_size])

    def pad_to_length(self, token_count: int) -> EncodedCondition:
        """Return a copy that is padded to `token_count` tokens, with the padding masked."""
        padding = token_count - self.text_mask.shape[1]
        return EncodedCondition(
            [pad(keys, (0, 0, 0, padding)) for keys in self.keys],
            [pad(values, (0, 0, 0, padding)) for values in self.values],
            pad(self.text_mask, (0, padding)),
            self.pooled_embedding.clone(),
            self.frame_counts.clone(),
        )

    def list_tensors(self) -> list[Tensor]:
        """Return all tensors in a fixed order."""
        return [*self.keys, *self.values, self.text_mask, self.pooled_embedding, self.frame_counts]

    def _map_tensors(self, transform: Callable[[Tensor], Tensor]) -> EncodedCondition:
        return EncodedCondition(
            [transform(keys) for keys in self.keys],
            [transform(values) for values in self.values],
            transform(self.text_mask),
            transform(self.pooled_embedding),
            transform(self.frame_counts),
        )
