"""Audiobox Aesthetics, which predicts human ratings of audio on a scale from 1 to 10."""

import warnings
from collections.abc import Sequence
from contextlib import redirect_stdout
from functools import partial
from typing import cast

import torch
from audiobox_aesthetics.model.aes import AesMultiOutput
from torch import Tensor

from voxrl.models.batching import map_batches
from voxrl.models.loading import get_default_device, resolve_model_directory, wrap_load_errors
from voxrl.models.wavlm import SAMPLE_RATE, WINDOW_SAMPLES, optimize_wavlm, pad_to_frame_boundary
from voxrl.ops.linear import prepack_linear_layers

_MAX_BATCH_SIZE = 24  # windows


class AudioboxPredictor:
    """A frozen Audiobox Aesthetics model in fp32, differentiable with respect to its input."""

    sample_rate = SAMPLE_RATE

    def __init__(self, model: str) -> None:
        self.device = get_default_device()
        warnings.filterwarnings("ignore", ".*weight_norm")
        with wrap_load_errors(model), redirect_stdout(None):  # `from_pretrained` prints to stdout.
            self.model = AesMultiOutput.from_pretrained(resolve_model_directory(model), strict=True)
        # The rounding error of bf16 is as large as the standard deviation of a group's scores.
        self.model.enable_autocast = False
        optimize_wavlm(self.model.wavlm_model)
        self.model.to(self.device).eval().requires_grad_(False)
        # Without these values, audiobox-aesthetics disables or scales down the gradient with
        # respect to the audio. The submodules remain in evaluation mode.
        self.model.training, self.model.freeze_encoder = True, False
        self.model.wavlm_model.feature_grad_mult = 1
        prepack_linear_layers(self.model)

    def predict_scores(self, waveforms: Sequence[Tensor], axes: Sequence[str]) -> Tensor:
        """Predict the [waveforms, axes] scores of [samples] waveforms at `sample_rate`.

        Each score is the mean over windows of up to 10 s, weighted by their lengths.
        """
        windows = [waveform.to(self.device).split(WINDOW_SAMPLES) for waveform in waveforms]
        all_windows = [window for row in windows for window in row]
        predict_batch = partial(self._predict_window_scores, axes)
        window_scores = iter(map_batches(predict_batch, all_windows, len, _MAX_BATCH_SIZE))
        means = [
            sum(next(window_scores) * len(window) / len(waveform) for window in row)
            for waveform, row in zip(waveforms, windows, strict=True)
        ]
        return torch.stack(cast(list[Tensor], means))

    def _predict_window_scores(self, axes: Sequence[str], windows: Sequence[Tensor]) -> Tensor:
        z_scores = self.model({"wav": pad_to_frame_boundary(torch.stack(list(windows)))[:, None]})
        statistics = self.model.target_transform
        return torch.stack(
            [z_scores[axis] * statistics[axis]["std"] + statistics[axis]["mean"] for axis in axes],
            1,
        )
