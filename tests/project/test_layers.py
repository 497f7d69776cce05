"""What import-linter cannot see: who touches a `Device`'s insides, and who runs a program."""

import ast

import vkgemm as vg
from tests.support.paths import ROOT

SOURCES = [path for folder in ("vkgemm", "bench", "examples") for path in (ROOT / folder).rglob("*.py")]


def nodes(kind):
    for path in SOURCES:
        found = (node for node in ast.walk(ast.parse(path.read_bytes())) if isinstance(node, kind))
        yield from ((path.relative_to(ROOT).as_posix(), node) for node in found)


def test_only_the_engine_touches_a_devices_private_names(device):
    private = {name for name in (*vars(device), *vars(vg.Device)) if name.startswith("_") and name[1] != "_"}
    assert {"_executor", "_lock", "_ready"} <= private
    uses = [(file, node) for file, node in nodes(ast.Attribute) if node.attr in private]
    outside = [
        (file, node.lineno) for file, node in uses if "_engine" not in file and ast.unparse(node.value) != "self"
    ]
    assert outside == []


def test_only_launch_runs_a_program():
    calls = [(file, node) for file, node in nodes(ast.Call) if "_engine" in file]
    assert [file for file, node in calls if ast.unparse(node.func).endswith(".run") and len(node.args) == 3] == [
        "vkgemm/_engine/launch.py"
    ]
