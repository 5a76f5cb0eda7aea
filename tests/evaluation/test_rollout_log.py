"""The rollout log, and the report's best and worst groups."""

import re

import numpy as np
import pytest

from evaluation.report import write_report
from evaluation.rollout_log import RolloutLog, format_audio_path
from voxrl.orchestrator.rollout_logger import serialize_advantages
from voxrl.utils.storage import Storage


def make_row(group, reward):
    return {
        **{"group": group, "id": str(group), "caption": f"<b>caption {reward}</b>", "seed": 1},
        **{"scores": {"a": reward, "b": None}, "reward": reward, "details": {}, "advantage": 0},
    }


def test_discard_deletes_later_steps_and_keeps_user_files(tmp_path):
    log = RolloutLog(Storage(str(tmp_path)))
    for step in (1, 2, 3):
        log.write_audio(format_audio_path(step, 0, 0), b"audio")
        log.write_rows(step, [make_row(0, 1)])
    (tmp_path / "rollouts/step-00000003/notes.txt").touch()
    log.discard_after(1)
    assert log.list_steps() == [1]
    remaining_files = {str(file.relative_to(tmp_path)) for file in tmp_path.glob("rollouts/*/*")}
    assert remaining_files == {
        "rollouts/step-00000001/000-00.flac",
        "rollouts/step-00000003/notes.txt",
    }


def test_segment_advantages_extend_last_bin_to_end_of_clip():
    assert serialize_advantages(np.array([0.5]), 2) == {"advantage": 0.5}
    fields = serialize_advantages(np.array([1.0] * 5 + [-1.0]), duration=1)
    assert fields == {"advantage": pytest.approx(-0.6), "segment_advantages": [(0, 1), (0.2, -1)]}


def test_report_shows_extreme_groups_of_recent_steps_as_text(tmp_path):
    storage = Storage(str(tmp_path))
    storage.write("metrics.jsonl", b'{"step": 6, "reward/total": 1}\n')
    for step in range(1, 7):
        RolloutLog(storage).write_rows(step, [make_row(0, step), make_row(1, step + 10)])
    with (tmp_path / "rollouts/step-00000006.jsonl").open("ab") as file:
        file.write(b'{"group": 2, "rew')
    write_report(storage)
    page = (tmp_path / "report.html").read_text()
    assert re.findall(r"&lt;b&gt;caption (\d+)", page) == ["16", "15", "14", "2", "3", "4"]
