"""Comparison of the batched path that GPUs use with the clip-by-clip path of CPUs."""

from unittest.mock import Mock

import pytest


def assert_batches_match_single_clips(monkeypatch, module, compute_scores):
    """Assert that batches give the same scores, with at most a quarter of `module`'s calls."""
    results = []
    for is_batched in (False, True):
        monkeypatch.setattr("voxrl.models.batching.prefers_batches", Mock(return_value=is_batched))
        forward_hook = Mock(return_value=None)
        with module.register_forward_hook(forward_hook):
            results.append((compute_scores(), forward_hook.call_count))
    (expected_scores, unbatched_call_count), (scores, call_count) = results
    assert 0 < 4 * call_count <= unbatched_call_count
    for score, expected in zip(scores, expected_scores, strict=True):
        assert score.value == pytest.approx(expected.value, abs=1e-4)
        for part, expected_part in zip(score.parts, expected.parts, strict=True):
            assert part == pytest.approx(expected_part, abs=1e-3)
