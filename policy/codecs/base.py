"""The codec interface."""

from collections.abc import Callable
from typing import Protocol

from torch import Tensor

StreamingDecoder = Callable[[Tensor], Tensor]


class Codec(Protocol):
    """Converts between mono audio and latent frames. All results are on the CPU."""

    sample_rate: int
    frame_rate: float

    def encode(self, audio: Tensor) -> Tensor:
        """Encode [batch, samples] audio to [batch, frames, dimensions] latents."""

    def create_streaming_decoder(self) -> StreamingDecoder:
        """Return a function that decodes [batch, frames, dimensions] to [batch, samples].

        The function is differentiable, and stateful: each call continues the previous call's audio.
        """
