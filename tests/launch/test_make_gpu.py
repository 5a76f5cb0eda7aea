"""`make gpu` at tiny sizes, on a CPU."""

import subprocess
import sys

from benchmarks.gpu import run_stage
from tests.helpers.process import REPOSITORY_ROOT


def test_every_stage_passes_at_tiny_sizes():
    command = [sys.executable, "-m", "benchmarks.gpu", "--tiny"]
    result = subprocess.run(command, capture_output=True, text=True, cwd=REPOSITORY_ROOT)
    assert result.returncode == 0, result.stdout + result.stderr
    stages = [line.partition(":")[0] for line in result.stdout.splitlines() if ": passed" in line]
    assert stages == ["pretrain", "nft", "art", "flow_grpo", "gradients", "evaluate", "step"]
    assert '"speedup"' in result.stdout


def test_failed_stage_prints_its_output_and_does_not_raise(tmp_path, capsys):
    assert not run_stage("broken", ["missing_module"], tmp_path / "log")
    output = capsys.readouterr().out
    assert "broken: FAILED" in output and "No module named missing_module" in output
