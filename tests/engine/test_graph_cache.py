"""A cached graph may reorder its dispatches, and must still give what the calls would give in their order."""

from unittest import mock

import numpy as np
import pytest

import vkgemm as vg
from vkgemm._engine.graph_cache import GraphCache
from vkgemm._runtime.recorder import Recorder


@pytest.fixture(autouse=True)
def unpoisoned(device, monkeypatch):
    """Each fill of a new array would hold its dispatch in place."""
    monkeypatch.setattr(device, "_poison", False)


@pytest.mark.parametrize("seed", range(4))
def test_a_random_program_of_reads_writes_and_fills(device, seed):
    rng = np.random.default_rng(seed)
    program, start = rng.integers(6, size=(60, 4)).tolist(), rng.integers(9, size=(6, 8)).astype(np.int32)

    def run(arrays, zeros):
        for kind, target, a, b in program:
            arrays[target][...] = (arrays[a] + (arrays[b] if kind else zeros())) + arrays[b]

    arrays, expected = [vg.asarray(each, device=device) for each in start], list(start.copy())
    graph = GraphCache().add(None, device, arrays)
    for _ in range(3):
        graph.run(lambda given: run(given, lambda: vg.zeros_like(given[0])))
        run(expected, lambda: 0)
    assert graph.is_captured
    assert [each.numpy().tolist() for each in arrays] == [each.tolist() for each in expected]


def test_separate_chains_share_their_barriers(device):
    def chains(inputs):
        return [each + each + each + each for each in inputs]

    graph = GraphCache().add(None, device, [vg.ones(8, device=device) for _ in range(5)])
    graph.run(chains)
    with mock.patch.object(Recorder, "barrier", autospec=True, side_effect=Recorder.barrier) as barrier:
        results = graph.run(chains)
    assert barrier.call_count == 2 + 2  # and one at each end
    assert [each.numpy().tolist() for each in results] == [[4.0] * 8] * 5
