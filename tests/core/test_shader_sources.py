"""The shaders agree with the modules that ship, and with the constants that Python also defines."""

import re
import shutil
import sys

import pytest

import build_shaders
from vkgemm._core.dtypes import ABSENT, SHADER_TYPES
from vkgemm._plan.attention.backward import Result
from vkgemm._plan.general.operations import OPERATIONS
from vkgemm._plan.general.walk import TYPE_NUMBERS
from vkgemm._plan.matmul.narrowing import Order
from vkgemm._plan.matmul.problem import ACTIVATIONS, Scaling

SHARED_CONSTANTS = {
    "lib/elements.glsl": {name: number for name, number in SHADER_TYPES.items() if name not in ("BOOL", "I64")}
    | {"ABSENT": ABSENT},
    "attention/attention_backward.comp": {result.name: result.value for result in Result},
    "general/values.glsl": dict(list(TYPE_NUMBERS.items())[8:]),
    "general/combine.glsl": {name.upper(): number for number, name in enumerate(OPERATIONS)},
    "lib/activation.glsl": {(name or "no_activation").upper(): number for number, name in enumerate(ACTIVATIONS)},
    "matmul/scales.glsl": {scaling.name: scaling.value for scaling in Scaling},
    "matmul/narrow_rows.comp": {order.name: order.value for order in Order},
}


@pytest.mark.parametrize(("file", "expected"), SHARED_CONSTANTS.items(), ids=SHARED_CONSTANTS)
def test_python_and_the_shaders_number_things_alike(file, expected):
    source = (build_shaders.SHADERS / file).read_text(encoding="utf-8")
    (declaration,) = re.findall(rf"^const uint ({next(iter(expected))} = [^;]+);", source, re.MULTILINE)
    assert {name: int(number) for name, number in re.findall(r"(\w+) = (\d+)", declaration)} == expected


@pytest.fixture
def check(monkeypatch, capsys):
    """Runs `build_shaders.py --check`, and gives its status and the modules that it calls stale."""
    monkeypatch.setattr(sys, "argv", ["build_shaders.py", "--check"])
    return lambda: (build_shaders.main(), set(re.findall(r"stale: (.+)", capsys.readouterr().out)))


def test_the_modules_that_ship_are_up_to_date(check):
    assert check() == (0, set())


@pytest.mark.parametrize(
    ("file", "affected"),
    [
        ("rowwise/copy.comp", "copy$"),
        ("formats/q4_0.glsl", r".*\.q4_0"),
        ("formats/common/k_scales.glsl", r".*\.q[45]_k"),
    ],
)
def test_check_names_the_modules_of_a_changed_source(check, monkeypatch, tmp_path, file, affected):
    shaders = shutil.copytree(build_shaders.SHADERS, tmp_path / "shaders")
    monkeypatch.setattr(build_shaders, "SHADERS", shaders)
    with (shaders / file).open("a") as source:
        source.write("const uint ADDED = 1;\n")
    assert check() == (1, {variant.name for variant in build_shaders.variants() if re.match(affected, variant.name)})


def test_check_names_the_modules_of_a_changed_codebook(check, monkeypatch):
    source = build_shaders.codebook_source
    monkeypatch.setattr(build_shaders, "codebook_source", lambda book: source(book) + " " * (book.grid == "IQ1_S"))
    assert check() == (1, {variant.name for variant in build_shaders.variants() if ".iq1_" in variant.name})


def test_check_sees_a_damaged_module_and_a_stray_one(check, monkeypatch, tmp_path):
    output = shutil.copytree(build_shaders.OUTPUT, tmp_path / "spirv")
    monkeypatch.setattr(build_shaders, "OUTPUT", output)
    (output / "matmul_split.tar.xz").write_bytes(b"cut off")
    (output / "stray.tar.xz").touch()
    assert check() == (1, {"matmul_split.dense", "matmul_split.dense.patches", "stray.tar.xz"})
