"""The conformance cases at lavapipe's other subgroup sizes, and with each optional feature off."""

import json
import os
import subprocess
import sys

import pytest

import vkgemm as vg
from tests.support.quick_cases import is_quick
from vkgemm._conformance import all_cases, run_cases
from vkgemm._conformance.case import AUTO
from vkgemm._core.caps import FEATURES, configured
from vkgemm._ops.call import Call

# Without matrices, which lavapipe has at 8 lanes only, matvec and integer_matvec are the only subgroup kernels.
# Their subgroup code has one form for dense weights, one for quantized ones, and one for integers.
LANE_FORMATS = "f32,q5_k,i8"
CHOOSING = ("linear", "matmul", "moe_linear", "scaled_mm", "attention")  # no feature changes the other operations


@pytest.mark.parametrize(
    "lanes", [pytest.param(4, marks=pytest.mark.rare), pytest.param(16, marks=pytest.mark.thorough)]
)  # tests/conformance/test_conformance.py runs at 8
def test_the_subgroup_kernels_at_other_sizes(device, lanes):
    if device.caps.driver_id != "llvmpipe":
        pytest.skip("only lavapipe's subgroup size can be set this way")
    command = [sys.executable, "-m", "vkgemm", "check", "--json", "--paths", "matvec", "--formats", LANE_FORMATS]
    variables = os.environ | {"LP_NATIVE_VECTOR_WIDTH": str(32 * lanes)}
    result = subprocess.run(command, env=variables, capture_output=True, text=True)
    assert result.stdout, result.stderr
    report = json.loads(result.stdout)
    assert (report["device"]["subgroup_size"], report["failures"], result.returncode) == (lanes, [], 0)
    assert {group["operation"] for group in report["groups"] if group["passed"]} >= {"linear", "scaled_mm"}


class Chosen(BaseException):
    """Ends a case at its first choice of kernel. It carries the features without which that choice would differ."""


def features_that_matter(case, device, monkeypatch):
    def stop_at_a_choice(call):
        planner, arguments, *_ = call.request
        plan = planner(device.caps, *arguments)
        if plan._choice is None:
            return run(call)
        others = {feature: planner(configured(device.caps, [feature], None, None), *arguments) for feature in FEATURES}
        raise Chosen(*(feature for feature, other in others.items() if other._dispatches != plan._dispatches))

    run = Call.run
    with monkeypatch.context() as patch:
        patch.setattr(Call, "run", stop_at_a_choice)
        try:
            case.run(device)
        except Chosen as chosen:
            return chosen.args
    return ()


@pytest.mark.rare
@pytest.mark.parametrize("operation", CHOOSING)
def test_the_cases_whose_plan_changes_with_a_feature_off(device, monkeypatch, operation):
    """A forced path either loses the feature and is skipped, or keeps its plan. So only the planner's choice counts."""
    cases = [case for case in all_cases() if (case.operation, case.route, case.large) == (operation, AUTO, False)]
    cases = list(filter(is_quick, cases))
    mattering = [features_that_matter(case, device, monkeypatch) for case in cases]
    if not any(mattering):
        pytest.skip(f"on this device, no feature changes a plan of {operation}")
    for feature in FEATURES:
        changed = [case for case, features in zip(cases, mattering, strict=True) if feature in features]
        with vg.Device(disable=[feature]) as without:
            results = run_cases(changed, without)
        assert [(result.case.id, result.reason) for result in results if result.status != "passed"] == [], feature
