import http.server
import subprocess
import sys
import threading
import time
from typing import NamedTuple

import huggingface_hub.constants
import numpy as np
import pytest
import torch
from transformers import AutoTokenizer

from policy.causal_dit.text_encoder import Tokenizer
from policy.config import TextSettings
from voxrl.models.loading import load_tensors, resolve_model_directory
from voxrl.utils.errors import VoxrlError

TEXT_ENCODER_NAME = "google/flan-t5-small"


class UnreachableHub(NamedTuple):
    server: http.server.HTTPServer  # bound, but not listening
    expected_tokens: list[list[int]]  # the result of `tokenize_caption`


@pytest.fixture
def unreachable_hub(monkeypatch):
    """Set the Hub endpoint to a closed loopback port, on which the test may start a server."""
    expected_tokens = AutoTokenizer.from_pretrained(TEXT_ENCODER_NAME)(["Rain falls."]).input_ids
    server = http.server.HTTPServer(("127.0.0.1", 0), HubHandler, bind_and_activate=False)
    with server:
        server.server_bind()
        endpoint = f"http://127.0.0.1:{server.server_port}"
        template = endpoint + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(huggingface_hub.constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(huggingface_hub.constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_ETAG_TIMEOUT", 10)
        yield UnreachableHub(server, expected_tokens)


class HubHandler(http.server.BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.send_response(200)
        self.send_header("X-Repo-Commit", 40 * "a")
        self.send_header("ETag", '"1"')
        self.send_header("Content-Length", "2")
        self.end_headers()

    def do_GET(self):
        self.do_HEAD()
        self.wfile.write(b"{}")


def tokenize_caption():
    tokenizer = Tokenizer(TextSettings(encoder=TEXT_ENCODER_NAME))
    return tokenizer(["Rain falls."]).input_ids.tolist()


def test_loading_uses_cache_and_reports_uncached_model_when_hub_is_unreachable(unreachable_hub):
    start_time = time.monotonic()
    assert tokenize_caption() == unreachable_hub.expected_tokens
    assert time.monotonic() - start_time < 15  # The retries for a single file would take longer.
    with pytest.raises(VoxrlError, match=r"'voxrl/missing': check .* the network"):
        resolve_model_directory("voxrl/missing")


def test_download_succeeds_when_hub_recovers_after_failed_probe(
    unreachable_hub, monkeypatch, tmp_path
):
    server, expected_tokens = unreachable_hub
    assert tokenize_caption() == expected_tokens
    assert not huggingface_hub.is_offline_mode()
    server.server_activate()
    threading.Thread(target=server.serve_forever, daemon=True).start()
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    try:
        assert (resolve_model_directory("voxrl/new") / "config.json").read_text() == "{}"
    finally:
        server.shutdown()


class GatedHubHandler(http.server.BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.send_response(401)
        self.send_header("X-Error-Code", "GatedRepo" if "gated" in self.path else "RepoNotFound")
        self.send_header("Content-Length", "0")
        self.end_headers()

    do_GET = do_HEAD


@pytest.mark.parametrize(
    ("name", "message"), [("voxrl/gated", "Request access"), ("voxrl/private", "check the name")]
)
def test_load_error_names_token_variable_when_hub_denies_access(unreachable_hub, name, message):
    server = unreachable_hub.server
    server.RequestHandlerClass = GatedHubHandler
    server.server_activate()
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    try:
        for load in (resolve_model_directory, lambda name: Tokenizer(TextSettings(encoder=name))):
            with pytest.raises(VoxrlError, match=f"{message}.* set HF_TOKEN"):
                load(name)
    finally:
        server.shutdown()


def test_loading_preserves_offline_mode_when_set_by_user(unreachable_hub, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert tokenize_caption() == unreachable_hub.expected_tokens
    assert huggingface_hub.is_offline_mode()


def test_resolve_model_directory_succeeds_in_new_process():
    code = (
        "from voxrl.models.loading import resolve_model_directory\n"
        "print(*resolve_model_directory('kyutai/mimi').iterdir())"
    )
    assert "model.safetensors" in subprocess.check_output([sys.executable, "-c", code], text=True)


def test_load_tensors_accepts_numpy_scalars(tmp_path):
    torch.save({"optimizer": {"lr": np.float64(0.5)}}, tmp_path / "a.pt")
    assert load_tensors(tmp_path / "a.pt") == {"optimizer": {"lr": 0.5}}
