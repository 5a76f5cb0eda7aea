"""TangoFlux (arXiv 2412.21037): text to 44.1 kHz stereo sound, on diffusers' Flux transformer."""

import json
import re
import shutil
from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from diffusers import AutoencoderOobleck, FluxTransformer2DModel
from diffusers.models.condition_embedders import condition_embedder_stable_audio as embedders
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from transformers import T5Config, T5EncoderModel

from clips import Prompt
from policy.base import Condition, EncodedPrompt, FlowPolicy
from policy.causal_dit.text_encoder import Tokenizer, validate_token_counts
from policy.config import TextSettings
from voxrl.models.loading import download_repository, wrap_load_errors
from voxrl.utils.errors import VoxrlError

_WEIGHTS_FILENAME, _FRAME_SECONDS = "tangoflux.safetensors", 2048 / 44_100
_FLUX_DEFAULTS = {"num_layers": 6, "num_single_layers": 18, "num_attention_heads": 8}
_DEFAULTS = {"audio_seq_len": 645, "max_duration": 30, "text_encoder_name": "google/flan-t5-large"}


class _Network(nn.Module):
    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__()  # The attribute names, including the misspelling, are the checkpoint's.
        width, max_duration = config["t5"].d_model, config["max_duration"]
        self.duration_emebdder = embedders.StableAudioNumberConditioner(width, 0, max_duration)
        self.fc = nn.Sequential(nn.Linear(width, width), nn.ReLU())
        sizes = {name: config[name] for name in _FLUX_DEFAULTS} | {"joint_attention_dim": width}
        self.transformer = FluxTransformer2DModel(pooled_projection_dim=width, **sizes)
        # Flux casts the timestep to this layer's output dtype, and bf16 would round it.
        self.transformer.x_embedder.register_forward_hook(lambda _, __, output: output.float())
        self.enable_gradient_checkpointing = self.transformer.enable_gradient_checkpointing

    def forward(self, latents: Tensor, sigmas: Tensor, inputs: Condition, branch: int) -> Tensor:
        """Return noise - data, [batch, frames, 64]. `branch` is 1 for the caption, 0 for none."""
        text, pooled = inputs["text"][:, branch], self.fc(inputs["pooled"][:, branch])
        tokens = torch.cat([text, self.duration_emebdder(inputs["duration"])], 1)
        audio_ids = torch.arange(latents.shape[1], device=latents.device)[:, None].expand(-1, 3)
        text_ids = audio_ids.new_zeros(tokens.shape[1], 3)
        return self.transformer(latents, tokens, pooled, sigmas, audio_ids, text_ids)[0].float()


class TangoFluxPolicy(FlowPolicy):
    """`model` is a directory or a hub id. The network always generates 645 frames (30 s)."""

    sample_rate, steps, guidance_scale = 44_100, 50, 4.5

    def __init__(self, model: str = "declare-lab/TangoFlux") -> None:
        self._resolve_file = lambda filename: download_repository(model, [filename]) / filename

    def build_model(self) -> nn.Module:
        return self._load_module(_WEIGHTS_FILENAME, "", lambda _: _Network(self._config))

    def validate_prompts(self, prompts: Sequence[Prompt]) -> None:
        for prompt in prompts:
            seconds, limit = self.resolve_duration(prompt), self._config["max_duration"]
            if not 1 <= seconds <= limit:
                raise VoxrlError(f"{prompt.source}: duration is {seconds:g} s. Use 1 to {limit} s.")
        validate_token_counts(prompts, TextSettings(encoder=self._config["text_encoder_name"]))

    def encode_prompt(self, prompt: Prompt, seeds: Sequence[int]) -> EncodedPrompt:
        # The transformer attends to the empty caption's padding, but the pooling excludes it.
        tokens = self._tokenizer(["", prompt.caption]).to(self.device)
        text, mask = self._text_encoder(**tokens)[0][None], tokens.attention_mask[..., None]
        duration, pooled = self.resolve_duration(prompt), (text * mask).sum(2) / mask.sum(1)
        condition = {"text": text, "pooled": pooled, "duration": torch.tensor([float(duration)])}
        times = (torch.arange(self._config["audio_seq_len"]) + 0.5) * _FRAME_SECONDS
        loss_mask = times - _FRAME_SECONDS / 2 < duration
        return EncodedPrompt(condition, (len(times), 64), duration, times, loss_mask)

    def predict_velocity(
        self,
        model: Any,
        latents: Tensor,
        timesteps: Tensor,
        condition: Condition,
        guidance_scale: float,
    ) -> Tensor:
        inputs = latents, 1 - timesteps[:, 0], condition  # TangoFlux's time is the noise level.
        output = model(*inputs, 1)
        return -(output if guidance_scale == 1 else model(*inputs, 0).lerp(output, guidance_scale))

    def decode_latents(self, latents: Tensor, condition: Condition) -> Tensor:
        # Omit the padding beyond the decoder's receptive field, which extends under 16 frames.
        frame_count = int(condition["duration"][0] / _FRAME_SECONDS) + 16
        return torch.cat([self._decoder(row[None, :frame_count].mT) for row in latents])

    def get_lora_target_modules(self, model: Any) -> list[str]:
        names = super().get_lora_target_modules(model)
        return [name for name in names if re.search(r"blocks\.\d+\.(attn|ff|proj)", name)]

    def save_pretrained(self, model: Any, directory: Path) -> None:
        weights = load_file(self._resolve_file(_WEIGHTS_FILENAME))  # which include the text encoder
        save_file(weights | model.state_dict(), directory / _WEIGHTS_FILENAME, {"format": "pt"})
        for filename in ("config.json", "vae.safetensors"):
            shutil.copyfile(self._resolve_file(filename), directory / filename)

    @cached_property
    def _config(self) -> dict[str, Any]:
        with wrap_load_errors(str(path := self._resolve_file("config.json"))):
            config = _FLUX_DEFAULTS | _DEFAULTS | json.loads(path.read_bytes())
        with wrap_load_errors(config["text_encoder_name"]):
            return config | {"t5": T5Config.from_pretrained(config["text_encoder_name"])}

    @cached_property
    def _tokenizer(self) -> Tokenizer:
        return Tokenizer(TextSettings(encoder=self._config["text_encoder_name"]))

    @cached_property
    def _text_encoder(self) -> nn.Module:
        config = self._config["t5"]
        t5 = self._load_module(_WEIGHTS_FILENAME, "text_encoder.", lambda _: T5EncoderModel(config))
        return t5.to(self.device).requires_grad_(False)

    @cached_property
    def _decoder(self) -> nn.Module:
        def build_decoder(weights: dict[str, Tensor]) -> nn.Module:
            width = weights["decoder.conv2.weight_v"].shape[1]
            return AutoencoderOobleck(decoder_channels=width).decoder

        decoder = self._load_module("vae.safetensors", "decoder.", build_decoder)
        return decoder.to(self.device).requires_grad_(False)

    def _load_module(self, filename: str, prefix: str, build: Callable[..., Any]) -> nn.Module:
        """Call `build` with the file's tensors, and load those under `prefix` into its result."""
        path = self._resolve_file(filename)
        try:
            weights = load_file(path)
            with torch.device("meta"):
                module = build(weights)
            state = {  # T5's tied embedding is stored once.
                name: weights[prefix + name.replace("encoder.embed_tokens", "shared")].float()
                for name in module.state_dict()
            }
            module.load_state_dict(state, assign=True)
        except (OSError, KeyError, RuntimeError, SafetensorError) as error:
            cause = " ".join(repr(error).split())[:300]
            raise VoxrlError(f"cannot load {path}: {cause}. Restore it and config.json.") from error
        return module.eval()
