"""Real DeepSpeed ranks on Ray, compared with single-process PyTorch."""

import asyncio
import sys
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import pytest
import ray
import torch

from learner.checkpoint import CheckpointManager
from learner.config import DecaySchedule, OptimizerSettings
from learner.muon import compute_muon_update, select_muon_parameters
from learner.rl_objective import RLObjective
from learner.types import LearnerSpec, MicroBatch, TrainerState
from learner.worker_group import LearnerWorkerGroup
from policy.base import EncodedPrompt
from policy.config import SamplerSettings
from policy.policy import RolloutGroup
from policy.weights import NumpyStateDict, WeightVersion, compute_checksum, copy_state_dict
from tests.helpers.algorithms import make_algorithm_spec, make_inputs
from tests.helpers.models import LATENT_DIM, TEXT_FEATURE_DIM, make_random_model, make_random_policy
from voxrl.runtime.cluster import connect_to_ray
from voxrl.runtime.resources import WorkerSettings
from voxrl.runtime.scheduler import create_resource_pools
from voxrl.runtime.state_dicts import put_state_dict
from voxrl.utils.errors import VoxrlError
from voxrl.utils.storage import Storage

OBJECTIVE_FACTORY = partial(RLObjective.from_spec, make_algorithm_spec("nft", anchor_ramp=0.2))
SAMPLER_SETTINGS = SamplerSettings(steps=4, chunk_frames=3, lag=1)
OPTIMIZER_SETTINGS = OptimizerSettings(learning_rate=1e-3, weight_decay=0.1, max_gradient_norm=0.5)
# There are five micro-batches, so that two ranks get unequal counts.
LOSS_WEIGHTS = [0.1, 0.3, 0.2, 0.25, 0.15]


class BaselineResult(NamedTuple):
    policy: NumpyStateDict
    old_policy: NumpyStateDict
    step_metrics: list[dict[str, float]]


@pytest.fixture(scope="module")
def slots():
    with connect_to_ray():
        worker_settings = {"learner": WorkerSettings(workers=2, cpus=0.5)}
        yield asyncio.run(create_resource_pools(worker_settings, timeout_seconds=20))[
            "learner"
        ].slots


def make_mini_batch(step, version=None):
    torch.manual_seed(step)
    mini_batch = []
    for index, loss_weight in enumerate(LOSS_WEIGHTS):
        condition = {
            "prompt_embeds": torch.randn(1, 4, TEXT_FEATURE_DIM),
            "duration": 1.0,
            "z": None,
        }
        encoded_prompt = EncodedPrompt(condition, (5 + index, LATENT_DIM), duration=1.0)
        group = RolloutGroup(encoded_prompt, torch.randn(2, *encoded_prompt.latent_shape), version)
        mini_batch.append(MicroBatch(make_inputs(group, [0.8, -0.6], seed=index), loss_weight))
    return mini_batch


def replace_inputs(batch, **changes):
    return replace(batch, inputs=replace(batch.inputs, **changes))


def put_mini_batch(step, version):
    """Return `make_mini_batch` with its groups in the object store, as the driver sends them."""
    return [
        replace_inputs(batch, group=ray.put(batch.inputs.group))
        for batch in make_mini_batch(step, version)
    ]


def define_objective_factory():
    """Return a local function, which Ray serializes by value, since actors cannot import a test."""

    def create_objective(policy, model):
        """Also make Muon's rounding depend on the rank, as on different GPU models. If that changed
        a rank's weights, it would reject the rollouts."""

        def compute_inexact_update(momentum):
            return compute_muon_update(momentum) * (1 + 1e-4 * torch.distributed.get_rank())

        sys.modules["learner.deepspeed_engine"].compute_muon_update = compute_inexact_update
        return OBJECTIVE_FACTORY(policy, model)

    return create_objective


def make_policy_source():
    return make_random_policy().with_sampler(SAMPLER_SETTINGS)


async def fetch_state_dicts(learners):
    return {
        stream.name: {name: value async for chunk in stream.chunks for name, value in chunk.items()}
        for stream in await learners.stream_state_dicts()
    }


def train_baseline(step_count, muon):
    """Train in this process, with neither DeepSpeed nor gradient accumulation."""
    policy, model = make_policy_source().create_policy(), make_random_model()
    objective, step_metrics = OBJECTIVE_FACTORY(policy, model), []
    muon_parameters = select_muon_parameters(policy, model, muon)
    adam_parameters = [
        parameter for parameter in model.parameters() if parameter not in set(muon_parameters)
    ]
    adam = torch.optim.AdamW(adam_parameters, 1e-3, OPTIMIZER_SETTINGS.betas, weight_decay=0.1)
    momentum_buffers = [torch.zeros_like(parameter) for parameter in muon_parameters]
    for step in range(1, step_count + 1):
        loss = sum(
            batch.loss_weight * objective.compute_loss(model, batch.inputs)[0]
            for batch in make_mini_batch(step)
        )
        loss.backward()
        gradient_norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        step_metrics.append({"loss": loss.item(), "gradient_norm": gradient_norm.item()})
        adam.step()
        for parameter, momentum in zip(muon_parameters, momentum_buffers, strict=True):
            update = compute_muon_update(momentum.lerp_(parameter.grad, 0.1))
            parameter.data -= 1e-3 * (update + 0.1 * parameter.data)
        model.zero_grad()
        objective.on_step_end(model, step)
    return BaselineResult(
        copy_state_dict(model), copy_state_dict(objective.models.old_policy), step_metrics
    )


@pytest.mark.parametrize(
    ("zero_stage", "resumed_world_size", "muon"), [(1, 2, "all"), (2, 1, False)]
)
def test_worker_group_matches_single_process_training_across_restart(
    slots, tmp_path, monkeypatch, zero_stage, resumed_world_size, muon
):
    monkeypatch.setattr("policy.tensor_files.MAX_CHUNK_BYTES", 20_000)  # several for each file
    manager = CheckpointManager(Storage(str(tmp_path)), keep_count=1)
    optimizer_settings = OPTIMIZER_SETTINGS.model_copy(update={"muon": muon})
    spec = LearnerSpec(
        define_objective_factory(),
        optimizer_settings,
        DecaySchedule(4),
        zero_stage,
        frames_per_batch=32,
    )
    policy_ref, step_metrics = ray.put(make_policy_source()), []

    async def run_steps(learners, steps):
        for step in steps:
            version = (await learners.publish_weights()).version
            metrics = await learners.train_step([put_mini_batch(step, version)])
            step_metrics.append({name: metrics[name] for name in ("loss", "gradient_norm")})
        return await fetch_state_dicts(learners)

    async def main():
        learners = LearnerWorkerGroup(slots, spec, policy_ref)
        await learners.start_workers()
        state_dicts = await run_steps(learners, [1, 2])
        await manager.save(learners.state, spec.schedule, {}, await learners.stream_state_dicts())
        resumed_learners = LearnerWorkerGroup(slots[:resumed_world_size], spec, policy_ref)
        await resumed_learners.start_workers(manager.load_latest())
        restored_state_dicts = await fetch_state_dicts(resumed_learners)
        torch.testing.assert_close(restored_state_dicts, state_dicts, rtol=0, atol=0)
        state_dicts = await run_steps(resumed_learners, [3, 4])
        await check_invalid_batches(resumed_learners, state_dicts)
        await check_consistency_after_errors(resumed_learners)
        return state_dicts

    state_dicts = asyncio.run(main())
    expected = train_baseline(4, muon)
    # Adam's update is invariant to the gradient's scale, so the gradient norm is compared too.
    torch.testing.assert_close(step_metrics, expected.step_metrics, rtol=1e-4, atol=0)
    torch.testing.assert_close(state_dicts["policy"], expected.policy, rtol=0, atol=2e-5)
    torch.testing.assert_close(state_dicts["anchor"], expected.old_policy, rtol=0, atol=2e-5)


async def check_invalid_batches(learners, state_dicts):
    """Check that unknown or stale versions are rejected, and a non-finite gradient is skipped."""
    version = (await learners.publish_weights()).version
    with pytest.raises(VoxrlError, match="rejected rollouts"):
        await learners.train_step([put_mini_batch(5, WeightVersion(version.step, "unknown"))])
    nan_batches = put_mini_batch(5, version)
    nan_batches[1] = replace_inputs(nan_batches[1], advantages=[float("nan"), 0], seed=0)
    assert (await learners.train_step([nan_batches]))["skipped_updates"] == 1
    assert learners.state == TrainerState(step=5, updates=4)
    current_state_dicts = await fetch_state_dicts(learners)
    for name in ("policy", "ema", "exp_avg"):
        assert compute_checksum(current_state_dicts[name]) == compute_checksum(state_dicts[name])
    with pytest.raises(VoxrlError, match="rejected rollouts"):
        await learners.train_step([put_mini_batch(6, version)])  # stale by one step
    version = (await learners.publish_weights()).version
    assert (await learners.train_step([put_mini_batch(6, version)]))["skipped_updates"] == 0
    await learners.train_step([])
    assert learners.state == TrainerState(step=7, updates=5)


async def check_consistency_after_errors(learners):
    """Check that the state is consistent after a failed step only if it applied no update."""
    valid_batches = put_mini_batch(7, (await learners.publish_weights()).version)
    # Only the last rank raises, in its second micro-batch.
    invalid_batches = [*valid_batches[:3], replace_inputs(valid_batches[3], advantages=None)]
    for mini_batches, expected in (
        ([invalid_batches], True),
        ([valid_batches, invalid_batches], False),
    ):
        with pytest.raises(TypeError):
            await learners.train_step(mini_batches)
        assert await learners.is_consistent() == expected


def test_put_state_dict_stores_lazy_arrays_as_ordinary_state_dict(slots, tmp_path):
    source = make_random_policy()
    source.save(tmp_path)
    fetched = ray.get(put_state_dict(source.read_trained_weights(str(tmp_path))))
    torch.testing.assert_close(fetched, source.state_dict, rtol=0, atol=0)
