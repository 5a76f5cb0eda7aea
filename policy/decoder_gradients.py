"""Backpropagation of audio gradients to latents, through the graph of the original decoding."""

from collections.abc import Hashable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from policy.base import FlowPolicy
from policy.policy import RolloutGroup

_MAX_CPU_GRAPH_BYTES = 1e9  # about 30 s of audio with Mimi
_MAX_GPU_MEMORY_FRACTION = 0.1


class _Graph(NamedTuple):
    """Consecutive clips of a group, decoded with autograd."""

    latents: Tensor  # [clips, frames, channels]
    audio: Tensor  # [clips, samples]
    byte_count: int  # of the activations that the backward pass needs


class DifferentiableDecoder:
    """Caches the graphs of decoded groups until their gradients arrive, within a memory limit.

    Clips whose graph was not cached are decoded again, which gives the same gradient.
    """

    def __init__(self, policy: FlowPolicy) -> None:
        self.policy = policy
        self.uses_autograd = type(policy).compute_vjp is FlowPolicy.compute_vjp
        self.max_bytes = _MAX_CPU_GRAPH_BYTES
        if policy.device.type == "cuda":
            total_bytes = torch.cuda.get_device_properties(policy.device).total_memory
            self.max_bytes = _MAX_GPU_MEMORY_FRACTION * total_bytes
        self.graphs: dict[tuple[Hashable, int], _Graph] = {}  # by group key and first clip
        self._expiring_keys: set[tuple[Hashable, int]] = set()

    def decode_group(self, key: Hashable, group: RolloutGroup) -> Tensor:
        """Return the group's mono [clips, samples] audio on the CPU."""
        if not self.uses_autograd:
            with torch.no_grad():
                return self.policy.decode_audio(group.latents, group.encoded_prompt).mean(1).cpu()
        audio_batches = []
        for clips in self._split_group(group):
            graph = self._build_graph(group, clips)
            audio_batches.append(graph.audio.detach())
            cached_bytes = sum(cached_graph.byte_count for cached_graph in self.graphs.values())
            if cached_bytes + graph.byte_count <= self.max_bytes:
                self.graphs[key, clips.start] = graph
            del graph  # before the next one is built
        return torch.cat(audio_batches).cpu()

    def backpropagate(self, key: Hashable, group: RolloutGroup, audio_gradients: Tensor) -> Tensor:
        """Map the gradient of `decode_group`'s result to that of `group.latents`."""
        if not self.uses_autograd:
            select_sample = group.encoded_prompt.select_sample
            return torch.stack(
                [
                    self.policy.compute_vjp(latents, select_sample(index), audio_gradients[index])
                    for index, latents in enumerate(group.latents)
                ]
            )
        gradients: list[Tensor] = []
        for clips in self._split_group(group):
            graph = self.graphs.pop((key, clips.start), None) or self._build_graph(group, clips)
            audio_gradient = audio_gradients[clips].to(graph.audio)
            gradients += torch.autograd.grad(graph.audio, graph.latents, audio_gradient)
        return torch.cat(gradients).cpu()

    def expire_graphs(self) -> None:
        """Free the graphs that were already cached at the previous call, as of dropped groups."""
        for key in self._expiring_keys:
            self.graphs.pop(key, None)
        self._expiring_keys = set(self.graphs)

    def _split_group(self, group: RolloutGroup) -> Iterator[slice]:
        batch_size = max(1, int(self.policy.decoder_batch_seconds / group.encoded_prompt.duration))
        for start in range(0, len(group.latents), batch_size):
            yield slice(start, start + batch_size)

    @torch.enable_grad()
    def _build_graph(self, group: RolloutGroup, clips: slice) -> _Graph:
        bytes_by_address: dict[int, int] = {}

        def record_activation(tensor: Tensor) -> Tensor:
            if tensor.grad_fn:
                storage = tensor.untyped_storage()
                bytes_by_address[storage.data_ptr()] = storage.nbytes()
            return tensor.detach()  # the tensor itself would form a reference cycle

        latents = group.latents[clips].to(self.policy.device, copy=True).requires_grad_()
        with torch.autograd.graph.saved_tensors_hooks(record_activation, lambda tensor: tensor):
            encoded = group.encoded_prompt.select_samples(clips)
            audio = self.policy.decode_audio(latents, encoded).mean(1)
        return _Graph(latents, audio, sum(bytes_by_address.values()))
