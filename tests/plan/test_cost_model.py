"""The factors that ship, on the times recorded on an H100."""

import json

import pytest

from bench import candidate_times, fit_cost_model
from bench.fit_cost_model import MODELS, Samples
from vkgemm._plan.factors import stored_factors


@pytest.fixture(scope="module")
def recorded():
    return candidate_times.read(fit_cost_model.TIMES)


@pytest.mark.parametrize("name", MODELS)
def test_the_planner_loses_little_on_shapes_that_it_was_not_fitted_to(recorded, name):
    samples, table = Samples(MODELS[name], *recorded), stored_factors()[name]
    assert sorted(table) == sorted([*samples.rows, "shared"])
    losses = samples.losses(table, samples.problems, is_held_out=True)
    assert len(losses) > 8
    assert losses.mean() < 0.04


@pytest.mark.rare
def test_held_out_times_do_not_reach_the_factors(recorded, tmp_path, capsys):
    caps, cases = recorded
    some, found = cases[::12], []
    for slowdown in (1, 10):
        changed = [
            case._replace(times={name: time * slowdown for name, time in case.times.items()})
            if case.is_held_out
            else case
            for case in some
        ]
        candidate_times.write(tmp_path / "times.json", caps, changed)
        fit_cost_model.main(["fit", str(tmp_path / "times.json"), "--out", str(tmp_path / "factors.json")])
        found.append(json.loads((tmp_path / "factors.json").read_text()))
    assert found[0] == found[1]
    assert "on held-out shapes" in capsys.readouterr().out
