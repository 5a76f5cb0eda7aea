"""Time the NFT loss and its gradient at the paper's size: `python -m benchmarks.learner`."""

import argparse

import torch

from benchmarks import paper
from benchmarks.support import print_metrics, time_call
from learner.algorithms.nft import NFT
from learner.rl_objective import RLObjective, RolloutInputs
from learner.types import MicroBatch
from policy.causal_dit.policy import CausalDiTPolicy
from policy.policy import RolloutGroup


def main() -> None:
    """Print the achieved TFLOP/s, and the time with and without gradient checkpointing."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--clips", type=int, default=6, help="the group size")
    parser.add_argument("--groups", type=int, help="by default, as many as the frame budget allows")
    parser.add_argument("--seconds", type=int, default=30, help="the duration of each clip")
    parser.add_argument(
        "--peak", type=float, default=paper.H100_TERAFLOPS, help="the GPU's peak TFLOP/s"
    )
    args = parser.parse_args()
    model = paper.build_paper_model()
    policy = CausalDiTPolicy(paper.POLICY_CONFIG, state_dict={}, reduction={})
    objective = RLObjective(NFT(shared_noise=False), policy, model)
    encoded = paper.create_encoded_prompt(args.seconds)
    group = RolloutGroup(encoded, torch.randn(args.clips, *encoded.latent_shape))
    group_frames = args.clips * encoded.latent_shape[0]
    group_count = args.groups or max(1, policy.get_frame_budget() // group_frames)
    is_cuda = policy.device.type == "cuda"

    def run_forward_backward() -> None:
        inputs = RolloutInputs(group, torch.rand(args.clips).tolist(), max_advantage=1, seed=0)
        batches = [MicroBatch(inputs, 1 / group_count)] * group_count
        (batch,) = objective.merge_batches(batches, group_count * group_frames)
        objective.compute_loss(model, batch.inputs)[0].backward()

    teraflop_count, seconds = paper.count_teraflops(run_forward_backward), {}
    for name, is_checkpointed in {"default": False, "activation_checkpointing": True}.items():
        model.gradient_checkpointing = is_checkpointed
        repeat_count = 5 if is_cuda else 1
        seconds[name] = min(time_call(run_forward_backward).seconds for _ in range(repeat_count))
    throughput = teraflop_count / seconds["default"]
    utilization = {"fraction_of_peak": throughput / args.peak} if is_cuda else {}
    print_metrics(teraflops=throughput, **utilization, groups=group_count, seconds=seconds)


if __name__ == "__main__":
    main()
