"""Time the sampler on the `paper` backbone with random weights: `python -m benchmarks.sampler`."""

import argparse
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from benchmarks import paper
from benchmarks.support import print_metrics, time_call
from benchmarks.uncached import sample_without_cache
from policy.causal_dit.conditioning import TextCondition
from policy.causal_dit.cuda_graphs import create_sampler
from policy.causal_dit.sampler import stream_latents
from policy.config import SamplerSettings
from voxrl.models.loading import get_default_device

GROUP_SIZE = 6
GPU_BATCH_SIZE = 48


@torch.no_grad()
def main() -> None:
    """Print the sampler's times, and its error relative to the uncached baseline."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--peak", type=float, default=paper.H100_TERAFLOPS, help="the GPU's peak TFLOP/s"
    )
    peak_teraflops, device = parser.parse_args().peak, get_default_device()
    model, sampler = paper.build_paper_model().eval(), create_sampler(device)
    default_settings = SamplerSettings()
    text_embeddings = [
        torch.randn(token_count, paper.TEXT_FEATURE_DIM, device=device)
        for token_count in (paper.TEXT_TOKEN_COUNT, 1)
    ]
    condition = TextCondition.from_embeddings(text_embeddings, [10.0] * 2)
    noise = torch.randn(GPU_BATCH_SIZE, 375, paper.LATENT_DIM, device=device)

    def stream_chunks(
        clip_count: int, duration_seconds: int, settings: SamplerSettings = default_settings
    ) -> Iterator[Tensor]:
        encoded_condition = model.encode_condition(condition).repeat_interleave(clip_count)
        frame_count = int(duration_seconds * paper.FRAME_RATE_HZ)
        return sampler(model, encoded_condition, noise[:clip_count, :frame_count], settings)

    def sample_latents(
        clip_count: int, duration_seconds: int, settings: SamplerSettings = default_settings
    ) -> Tensor:
        return torch.cat(list(stream_chunks(clip_count, duration_seconds, settings)), 1)

    def measure_seconds(function: Callable[[], object]) -> float:
        if device.type == "cuda":
            function()  # The first call captures the CUDA graphs.
        return time_call(function).seconds

    reference, uncached_seconds = time_call(
        lambda: sample_without_cache(model, condition, noise[:1, :125], default_settings)
    )
    model.prepack_weights()
    # This call also serves as the warmup.
    relative_error = (sample_latents(1, 10) - reference).norm() / reference.norm()
    seconds = {
        "single": measure_seconds(lambda: sample_latents(1, 10)),
        "first_chunk": measure_seconds(lambda: next(stream_chunks(1, 10))),
        "grouped": measure_seconds(lambda: sample_latents(GROUP_SIZE, 10)) / GROUP_SIZE,
        "single_30s": measure_seconds(lambda: sample_latents(1, 30)),
        "uncached": uncached_seconds,
        "guide_every_5": measure_seconds(
            lambda: sample_latents(1, 10, SamplerSettings(guide_every=5))
        ),
    }
    device_metrics = {}
    if device.type == "cuda":
        seconds["batch_of_48"] = measure_seconds(lambda: sample_latents(GPU_BATCH_SIZE, 10))
        encoded_condition = model.encode_condition(condition)
        teraflop_per_clip = paper.count_teraflops(
            lambda: list(
                stream_latents(model, encoded_condition, noise[:1, :125], default_settings)
            )
        )
        achieved_teraflops = GPU_BATCH_SIZE * teraflop_per_clip / seconds["batch_of_48"]
        device_metrics["fraction_of_peak"] = achieved_teraflops / peak_teraflops
    else:
        model.prepack_weights(int8=True)
        seconds["int8"] = measure_seconds(lambda: sample_latents(1, 10))
    print_metrics(
        long_to_short_time_ratio=seconds["single_30s"] / 3 / seconds["single"],
        relative_error=float(relative_error),
        **device_metrics,
        seconds=seconds,
    )


if __name__ == "__main__":
    main()
