"""Loading of Whisper checkpoints into the openai-whisper model class."""

import re
from pathlib import Path
from typing import Any

import torch
import whisper

from voxrl.models.loading import load_frozen_model, load_tensors, wrap_load_errors

# Maps a pattern in a state dict key of transformers to its replacement for openai-whisper.
_KEY_REPLACEMENTS = {
    r"\.layers\.": ".blocks.",
    r"\.self_attn\.": ".attn.",
    r"\.encoder_attn\.": ".cross_attn.",
    r"\.self_attn_layer_norm\.": ".attn_ln.",
    r"\.encoder_attn_layer_norm\.": ".cross_attn_ln.",
    r"\.final_layer_norm\.": ".mlp_ln.",
    r"\.q_proj\.": ".query.",
    r"\.k_proj\.": ".key.",
    r"\.v_proj\.": ".value.",
    r"\.out_proj\.": ".out.",
    r"\.fc1\.": ".mlp.0.",
    r"\.fc2\.": ".mlp.2.",
    r"\.embed_tokens\.": ".token_embedding.",
    r"\.embed_positions\.weight": ".positional_embedding",
    r"^encoder\.layer_norm\.": "encoder.ln_post.",
    r"^decoder\.layer_norm\.": "decoder.ln.",
}


def load_whisper(name: str, device: torch.device, dtype: torch.dtype = torch.float32) -> Any:
    """Load Whisper from an official name, a `.pt` file, a Hugging Face Hub ID or a directory."""
    from transformers.initialization import no_init_weights

    if name in whisper.available_models():
        with wrap_load_errors(name):
            model = whisper.load_model(name, "cpu")
    else:
        is_file = name.endswith(".pt")
        checkpoint = load_tensors(Path(name)) if is_file else _convert_hf_checkpoint(name, dtype)
        with no_init_weights():  # the untouched pages of its own weights use no memory
            model = whisper.Whisper(whisper.ModelDimensions(**checkpoint["dims"]))
        model.load_state_dict(checkpoint["model_state_dict"], assign=True)
    model.to(device, dtype)
    for layer in model.modules():
        if isinstance(layer, torch.nn.LayerNorm):
            layer.float()  # openai-whisper converts their inputs to fp32
    return model.eval()


def _convert_hf_checkpoint(name: str, dtype: torch.dtype) -> dict[str, Any]:
    """Load a transformers checkpoint, and convert it to the format of openai-whisper."""
    from transformers import WhisperModel

    hf_model = load_frozen_model(WhisperModel, name, torch.device("cpu"), dtype)
    config, state_dict = hf_model.config, {}
    for key, value in hf_model.state_dict().items():
        for pattern, replacement in _KEY_REPLACEMENTS.items():
            key = re.sub(pattern, replacement, key)
        state_dict[key] = value
    dims = {
        "n_mels": config.num_mel_bins,
        "n_vocab": config.vocab_size,
        "n_audio_ctx": config.max_source_positions,
        "n_audio_state": config.d_model,
        "n_audio_head": config.encoder_attention_heads,
        "n_audio_layer": config.encoder_layers,
        "n_text_ctx": config.max_target_positions,
        "n_text_state": config.d_model,
        "n_text_head": config.decoder_attention_heads,
        "n_text_layer": config.decoder_layers,
    }
    return {"dims": dims, "model_state_dict": state_dict}
