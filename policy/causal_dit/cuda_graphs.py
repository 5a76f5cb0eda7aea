"""A sampler that uses CUDA graphs, because kernel launch overhead dominates a step on a GPU.

The solver step is captured once for each window length. Token and frame counts are padded to
bucket sizes, so that many prompts reuse the same graph.
"""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor

from policy.causal_dit.conditioning import EncodedCondition
from policy.causal_dit.model import CausalDiT
from policy.causal_dit.sampler import ChunkedEulerSolver, stream_latents
from policy.config import SamplerSettings
from policy.solver import StepCallback

StepFunction = Callable[[], None]
# Runs a step function once and returns a function that replays it.
GraphCapturer = Callable[[StepFunction], StepFunction]

_MIN_BUCKET_SIZE = 128  # frames or tokens
_MAX_CACHED_SOLVERS = 8


class CudaGraphCapturer:
    """Captures CUDA graphs that share one memory pool and one stream."""

    def __init__(self) -> None:
        self.memory_pool = torch.cuda.graph_pool_handle()
        self.stream = torch.cuda.Stream()

    def __call__(self, run_step: StepFunction) -> StepFunction:
        """Run `run_step` once, capture it, and return the graph's replay function."""
        # Warm up on the capture stream, because CUDA libraries initialize lazily.
        self.stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self.stream):
            run_step()
        torch.cuda.current_stream().wait_stream(self.stream)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, pool=self.memory_pool, stream=self.stream):
            run_step()  # The kernels are captured but not executed.
        return graph.replay


class CudaGraphSolver(ChunkedEulerSolver):
    """A solver that replays one graph for each window length, with and without guidance."""

    def __init__(
        self,
        model: CausalDiT,
        settings: SamplerSettings,
        condition: EncodedCondition,
        latents: Tensor,
        capture_graph: GraphCapturer,
    ) -> None:
        super().__init__(model, settings, condition, latents)
        self.capture_graph = capture_graph
        self.replay_functions: dict[tuple[int, bool], StepFunction] = {}

    def reset_inputs(self, condition: EncodedCondition, noise: Tensor) -> None:
        """Load a new condition and [batch, frames, dimensions] noise, and reset state in place."""
        tensor_pairs = zip(self.condition.list_tensors(), condition.list_tensors(), strict=True)
        for destination, source in tensor_pairs:
            destination.copy_(source)
        self.condition.frame_counts.clamp_(max=noise.shape[1])
        self.latents.zero_()[:, : noise.shape[1]] = noise
        self.step.zero_()
        self.window_start.zero_()
        self.cache.clear()

    def step_window(self, window: slice, is_guided: bool) -> None:
        """Run one step on `window` by replaying its graph, which is captured on first use."""
        # A partial last chunk is padded, so that the clip's length needs no graphs of its own.
        stop = min(window.stop + -window.stop % self.settings.chunk_frames, self.latents.shape[1])
        key = (stop - window.start, is_guided)
        if key in self.replay_functions:
            self.replay_functions[key]()
        else:
            self.replay_functions[key] = self.capture_graph(partial(self.run_euler_step, *key))


class CudaGraphSampler:
    """A replacement for `stream_latents`. The model's weights may be updated only in place."""

    def __init__(self, capturer_factory: Callable[[], GraphCapturer] = CudaGraphCapturer) -> None:
        self.capturer_factory = capturer_factory
        self.cached_solvers: dict[tuple[object, ...], CudaGraphSolver] = {}

    @torch.no_grad()
    def __call__(
        self,
        model: CausalDiT,
        condition: EncodedCondition,
        noise: Tensor,
        settings: SamplerSettings,
        on_step: StepCallback | None = None,
    ) -> Iterator[Tensor]:
        """Denoise [batch, frames, dimensions] `noise`, and yield frames as they become final."""
        batch_size, frame_count, dimensions = noise.shape
        condition = condition.pad_to_length(_round_up_to_bucket(condition.text_mask.shape[1]))
        shape = (batch_size, _round_up_to_bucket(frame_count), dimensions)
        key = (model, settings, shape, condition.text_mask.shape)
        # Remove the solver from the cache while it is in use, because streams can be concurrent.
        solver = self.cached_solvers.pop(key, None) or CudaGraphSolver(
            model, settings, condition, noise.new_zeros(shape), self.capturer_factory()
        )
        solver.reset_inputs(condition, noise)
        try:
            yield from solver.stream(frame_count, on_step)
        finally:
            self.cached_solvers[key] = solver
            if len(self.cached_solvers) > _MAX_CACHED_SOLVERS:
                del self.cached_solvers[next(iter(self.cached_solvers))]


def create_sampler(device: torch.device) -> Callable[..., Iterator[Tensor]]:
    """Return a `CudaGraphSampler` for a CUDA device, and `stream_latents` for any other."""
    return CudaGraphSampler() if device.type == "cuda" else stream_latents


def _round_up_to_bucket(length: int) -> int:
    """Round `length` up to a power of two, and to at least `_MIN_BUCKET_SIZE`."""
    return max(_MIN_BUCKET_SIZE, 1 << (length - 1).bit_length())
