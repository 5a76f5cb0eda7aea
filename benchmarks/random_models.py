"""The large models of the `paper` recipe with random weights, which need no download."""

from dataclasses import asdict, replace
from pathlib import Path

import torch
import whisper
from transformers import AutoTokenizer, T5Config, T5EncoderModel

from benchmarks import paper
from policy.config import TextSettings
from policy.store import StoredPolicy
from policy.weights import copy_state_dict
from voxrl.models.loading import get_default_device

_WHISPER_LARGE_V3 = whisper.ModelDimensions(128, 1500, 1280, 20, 32, 51866, 448, 1280, 20, 32)
_FLAN_T5_LARGE = T5Config(
    d_model=1024, d_ff=2816, num_layers=24, num_heads=16, feed_forward_proj="gated-gelu"
)


def write_paper_policy(directory: Path) -> Path:
    """Write a policy with the paper's backbone and text encoder, and the starter's codec."""
    starter, encoder_directory = StoredPolicy.load("starter"), directory / "text-encoder"
    with get_default_device():
        T5EncoderModel(_FLAN_T5_LARGE).half().save_pretrained(encoder_directory)
    AutoTokenizer.from_pretrained(starter.config.text.encoder).save_pretrained(encoder_directory)
    text_settings = TextSettings(encoder=str(encoder_directory))
    config = paper.POLICY_CONFIG.model_copy(update={"text": text_settings})
    state_dict = copy_state_dict(paper.build_paper_model())
    replace(starter, config=config, state_dict=state_dict).save(directory / "policy")
    return directory / "policy"


def write_whisper_large(directory: Path) -> Path:
    """Write a checkpoint of large-v3's size. It decodes every clip up to the token limit."""
    with get_default_device():
        model = whisper.Whisper(_WHISPER_LARGE_V3)
    torch.nn.init.normal_(model.decoder.positional_embedding, std=0.02)  # it is uninitialized
    checkpoint = {"dims": asdict(_WHISPER_LARGE_V3), "model_state_dict": model.half().state_dict()}
    torch.save(checkpoint, directory / "whisper.pt")
    return directory / "whisper.pt"
