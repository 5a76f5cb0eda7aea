"""CPU tests of the GPU code path, with simulated CUDA graphs."""

from typing import Any, NamedTuple

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from policy.causal_dit.cuda_graphs import CudaGraphSampler
from policy.causal_dit.sampler import ChunkedEulerSolver, stream_latents
from policy.config import SamplerSettings
from tests.helpers.models import LATENT_DIM, make_random_condition, make_random_model
from voxrl.ops import kernels
from voxrl.ops.linear import prepack_linear_layers

SAMPLER_SETTINGS = SamplerSettings(steps=4, chunk_frames=3, lag=2, guidance=2)


class KernelCall(NamedTuple):
    kernel: Any
    args: tuple
    kwargs: dict
    result: Any


class SimulatedGraph(TorchDispatchMode):
    """Replays kernels on the same memory without the calling Python code, as a CUDA graph does."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, kernel, _, args=(), kwargs=None):
        result = kernel(*args, **kwargs or {})
        assert all(isinstance(leaf, torch.Tensor) for leaf in tree_leaves(result)), kernel
        self.calls.append(KernelCall(kernel, args, kwargs or {}, result))
        return result

    def replay(self):
        for call in self.calls:
            result = call.kernel(*call.args, **call.kwargs)
            output_pairs = zip(tree_leaves(call.result), tree_leaves(result), strict=True)
            for captured_output, new_output in output_pairs:
                if captured_output.data_ptr() != new_output.data_ptr():
                    captured_output.copy_(new_output)


def capture_simulated_graph(run_step):
    solver = run_step.func.__self__
    if not solver.replay_functions:
        # The cache allocates its buffers in the first call, which a GPU does not capture either.
        state = [solver.latents, solver.step, solver.window_start]
        initial_state = [tensor.clone() for tensor in state]
        run_step()
        for tensor, initial_value in zip(state, initial_state, strict=True):
            tensor.copy_(initial_value)
        solver.cache.clear()
    with SimulatedGraph() as graph:
        run_step()
    return graph.replay


@pytest.fixture(autouse=True)
def disable_onednn_and_gradients(monkeypatch):
    monkeypatch.setattr(kernels, "HAS_ONEDNN", False)
    with torch.no_grad():
        yield


def sample_latents(sampler, model, condition, noise, settings=SAMPLER_SETTINGS):
    return torch.cat(list(sampler(model, condition, noise, settings)), 1)


@pytest.mark.parametrize("guide_every", [1, 2])
def test_graph_sampler_reuses_graphs_when_prompts_lengths_and_weights_change(guide_every):
    model = make_random_model()
    graph_sampler = CudaGraphSampler(lambda: capture_simulated_graph)
    settings = SAMPLER_SETTINGS.model_copy(update={"guide_every": guide_every})
    for seed, (token_count, frame_count) in enumerate([(5, 20), (9, 14), (2, 20)]):
        model.load_state_dict(make_random_model(seed).state_dict())
        model.prepack_weights()
        text_condition = make_random_condition(token_count, 1)
        condition = model.encode_condition(text_condition).repeat_interleave(2)
        inputs = (model, condition, torch.randn(2, frame_count, LATENT_DIM), settings)
        expected = sample_latents(stream_latents, *inputs)
        actual = sample_latents(graph_sampler, *inputs)
        torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)
    (solver,) = graph_sampler.cached_solvers.values()
    assert len(solver.replay_functions) <= 12  # The three clips take 44 steps in total.


def test_graph_sampler_continues_from_result_of_step_callback():
    model = make_random_model()
    condition = model.encode_condition(make_random_condition(5, 1)).repeat_interleave(2)
    inputs = (model, condition, torch.randn(2, 14, LATENT_DIM), SAMPLER_SETTINGS)

    def halve_step(step, latents, next_latents):
        return (latents + next_latents) / 2

    samplers = (CudaGraphSampler(lambda: capture_simulated_graph), stream_latents)
    actual, expected = (torch.cat(list(sampler(*inputs, halve_step)), 1) for sampler in samplers)
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)
    assert not torch.allclose(actual, sample_latents(stream_latents, *inputs), atol=0.01)


def test_euler_step_compiles_without_graph_breaks():
    model = make_random_model()
    condition = model.encode_condition(make_random_condition(4, 1))
    noise = torch.randn(1, 9, LATENT_DIM)
    eager_solver = ChunkedEulerSolver(model, SAMPLER_SETTINGS, condition, noise.clone())
    compiled_solver = ChunkedEulerSolver(model, SAMPLER_SETTINGS, condition, noise.clone())
    for solver in (eager_solver, compiled_solver):
        solver.run_euler_step(3, True)  # The first step allocates the cache.
    eager_solver.run_euler_step(3, True)
    torch.compile(compiled_solver.run_euler_step, fullgraph=True, backend="eager")(3, True)
    torch.testing.assert_close(compiled_solver.latents, eager_solver.latents)


def test_sampler_in_bf16_is_close_to_fp32(monkeypatch):
    model = make_random_model()
    condition = make_random_condition(4, 1)
    noise = torch.randn(1, 20, LATENT_DIM)
    fp32_latents = sample_latents(stream_latents, model, model.encode_condition(condition), noise)
    prepack_linear_layers(model, torch.bfloat16)
    monkeypatch.setattr("policy.causal_dit.model._create_autocast", lambda _: torch.autocast("cpu"))
    bf16_latents = sample_latents(stream_latents, model, model.encode_condition(condition), noise)
    assert 0 < (bf16_latents - fp32_latents).norm() < 0.05 * fp32_latents.norm()
