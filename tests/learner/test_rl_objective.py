"""The merging of micro-batches, and the errors for a user's invalid `compute_loss`."""

from collections import Counter
from dataclasses import replace
from unittest.mock import Mock

import pytest
import torch

from benchmarks import paper
from learner.algorithms.base import Algorithm
from learner.algorithms.nft import NFT
from learner.rl_objective import RLObjective
from learner.types import MicroBatch
from policy.causal_dit.policy import CausalDiTPolicy
from policy.config import SamplerSettings
from policy.trajectory import Transition
from tests.helpers.algorithms import create_objective, make_inputs
from tests.helpers.models import (
    make_flow_policy,
    make_random_encoded_prompt,
    make_random_group,
    make_random_model,
)
from voxrl.utils.errors import VoxrlError


def compute_plugin_loss(build_result):
    class Plugin(Algorithm):
        def compute_loss(self, models, batch):
            return build_result(models.model.output.bias.sum(), batch)

    model = make_random_model()
    objective = RLObjective(Plugin(), make_flow_policy(SamplerSettings()), model)
    return objective.compute_loss(model, make_inputs(make_random_group(2, 3), [1, -1]))


@pytest.mark.parametrize(
    ("build_result", "message"),
    [
        (lambda loss, _: loss, "must return"),
        (lambda loss, _: (loss, None), "must return"),
        (lambda loss, _: (loss.detach(), {}), "with a gradient"),
        (lambda loss, _: (loss.expand(2), {}), "scalar tensor"),
        (lambda loss, _: (loss, {"kl": torch.ones(2)}), "'kl' .* Return its mean"),
        (lambda loss, _: (loss, {"loss": 1}), "'loss' .* Rename it"),
        (lambda _, batch: batch.get_transition(), "attribute `trajectory`"),
    ],
)
def test_invalid_result_raises_error_that_names_fix(build_result, message):
    with pytest.raises(VoxrlError, match=message):
        compute_plugin_loss(build_result)


def test_float_metric_is_converted_to_tensor():
    _, metrics = compute_plugin_loss(lambda loss, _: (loss, {"kl": 0.5}))
    assert metrics["kl"].item() == 0.5


def get_paper_frame_budget(monkeypatch, gpu_bytes):
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: Mock(total_memory=gpu_bytes))
    policy = CausalDiTPolicy(paper.POLICY_CONFIG, {}, {})
    policy.device = torch.device("cuda")
    return policy.get_frame_budget()


@pytest.mark.parametrize("algorithm_name", ["nft", "art", "flow_grpo"])
def test_paper_sized_step_needs_a_quarter_of_the_passes_and_gives_the_same_gradient(
    monkeypatch, algorithm_name
):
    """One of 8 ranks, each with 80 GB, gets 6 of the 48 groups. The clips last 10 to 30 s."""
    policy, model = make_flow_policy(SamplerSettings()), make_random_model()
    objective, batches = create_objective(algorithm_name, policy, model), []
    model.load_state_dict(make_random_model(seed=1).state_dict())  # so that the KL is not 0
    for index, frame_count in enumerate([125, 375, 213, 290, 163, 338] * 2):
        encoded = make_random_encoded_prompt(frame_count, frame_count / 12.5, token_count=2 + index)
        group = replace(make_random_group(6, frame_count), encoded_prompt=encoded)
        step = len(policy.get_schedule(encoded)) * (index + 1) // 14
        transition = Transition(step, group.latents, group.latents + 0.1)
        inputs = make_inputs(
            replace(group, trajectory=(transition,)), torch.randn(6).tolist(), index
        )
        batches.append(MicroBatch(inputs, loss_weight=(index + 1) / 78))

    def compute_gradient(micro_batches):
        forward_hook, totals = Mock(return_value=None), Counter()
        model.zero_grad()
        with model.project.register_forward_hook(forward_hook):
            for batch in micro_batches:
                loss, metrics = objective.compute_loss(model, batch.inputs)
                (batch.loss_weight * loss).backward()
                totals.update(
                    {name: batch.loss_weight * value.item() for name, value in metrics.items()}
                )
        gradient = torch.cat([parameter.grad.flatten() for parameter in model.parameters()])
        return gradient, dict(totals), forward_hook.call_count

    expected_gradient, expected_metrics, unbatched_call_count = compute_gradient(batches)
    merged = objective.merge_batches(batches, get_paper_frame_budget(monkeypatch, 85e9))
    gradient, metrics, call_count = compute_gradient(merged)
    assert 4 * call_count <= unbatched_call_count
    assert (gradient - expected_gradient).norm() < 1e-4 * expected_gradient.norm()
    assert metrics == pytest.approx(expected_metrics, rel=1e-3)


def test_subclass_with_its_own_compute_loss_is_not_merged():
    class ScaledNFT(NFT):
        def compute_loss(self, models, batch):
            loss, metrics = super().compute_loss(models, batch)
            return 2 * loss, metrics

    objective = RLObjective(ScaledNFT(), make_flow_policy(SamplerSettings()), make_random_model())
    batches = [MicroBatch(make_inputs(make_random_group(2, 3), [1, -1]), 0.5)] * 2
    assert objective.merge_batches(batches, frame_budget=1000) is batches
