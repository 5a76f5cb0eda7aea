"""`voxrl report` with several runs."""

import base64
import re
import shutil

import pytest
import yaml

from evaluation.media import compute_moving_average
from evaluation.run_comparison import write_comparison
from tests.helpers.audio import DATA_DIRECTORY
from tests.helpers.process import run_voxrl
from voxrl.utils.errors import VoxrlError
from voxrl.utils.storage import Storage


@pytest.fixture
def runs(tmp_path):
    directories = [tmp_path / "_first", tmp_path / "<second>"]
    for directory in directories:
        shutil.copytree(DATA_DIRECTORY / "stored/1/post-trained", directory)
    config = yaml.safe_load((directories[1] / "config.yaml").read_text())
    config["optimizer"]["learning_rate"] = 0.5
    config["rewards"]["quiet"]["options"] = {"api_key": "hunter2222"}
    (directories[1] / "config.yaml").write_text(yaml.safe_dump(config))
    (directories[1] / "evaluation.json").unlink()
    return directories


def test_report_lists_differing_settings_and_overlays_runs(runs, tmp_path):
    lines = run_voxrl("report", *runs, cwd=tmp_path).stdout.splitlines()
    assert [line.split() for line in lines[1:4]] == [
        ["_first", "<second>"],
        ["optimizer.learning_rate", "0.01", "0.5"],
        ["rewards.quiet.options.api_key", "-", "<redacted>"],
    ]
    assert any(re.fullmatch(r"reward = quiet .*\(\+0\.192; .*\) +-", line) for line in lines)
    page = (tmp_path / lines[-1]).read_text()
    assert "<second>" not in page and "hunter2222" not in page
    chart = re.search(r'alt="guard/reward = guard/quiet by step" src="[^,]*,([^"]*)', page)[1]
    assert all(label in base64.b64decode(chart) for label in (b"_first", b"&lt;second&gt;"))


def test_comparison_replaces_only_an_earlier_comparison(runs, tmp_path):
    storages, file = [Storage(str(run)) for run in runs], tmp_path / "page.html"
    assert write_comparison(storages, file) == write_comparison(storages, file)
    file.write_text("my notes")
    with pytest.raises(VoxrlError, match="is not a comparison"):
        write_comparison(storages, file)
    assert file.read_text() == "my notes"


def test_moving_average_removes_alternating_noise_without_lag():
    values = [step + (-1) ** step * 10 for step in range(50)]
    assert compute_moving_average(values)[5:-5] == pytest.approx(range(5, 45), abs=1)
