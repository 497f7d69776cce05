"""A device on which the direct kernels run, slowly, in another GPU's lane order."""

import dataclasses
import shutil
from pathlib import Path

import pytest

import build_shaders
import vkgemm as vg
from vkgemm._core import modules

STAND_INS = Path(__file__).with_name("emulated")
REPLACEMENTS = {
    "gl_SubgroupInvocationID": "LANE",
    "gl_SubgroupID": "SUBGROUP",
    "gl_SubgroupSize": "EMULATED_LANES",
    "subgroupElect()": "(LANE == 0)",
    "subgroupAdd": "emulatedAdd",
    "subgroupMax": "emulatedMax",
    "subgroupShuffle": "emulatedShuffle",
    "subgroupBarrier": "barrier",
}


def place_function(name, places):
    """Each of a lane's places is its first plus the same offset as in lane 0, which keeps the tables small."""
    firsts, offsets = [row[0] for row in places], places[0]
    assert places == [[first + offset for offset in offsets] for first in firsts]
    tables = [f"uint[]({', '.join(map(str, numbers))})" for numbers in (firsts, offsets)]
    return (
        f"const uint {name}_LENGTH = {len(offsets)};\n"
        f"uint placeIn{name}(uint e) {{ return {tables[0]}[LANE] + {tables[1]}[e]; }}\n"
    )


def emulated_device(hardware, folder, monkeypatch):
    if not shutil.which("glslc"):
        pytest.skip("needs glslc: run scripts/run --shader-tools pytest")
    shaders = shutil.copytree(build_shaders.SHADERS, folder / "shaders")
    for path in shaders.glob("*/*.*"):
        text = path.read_text()
        for real, emulated in REPLACEMENTS.items():
            text = text.replace(real, emulated)
        path.write_text(text)
    with (shaders / "lib" / "common.glsl").open("a") as common:
        common.write(f"#define EMULATED_LANES {hardware.lanes}\n" + (STAND_INS / "subgroups.glsl").read_text())
    places = "".join(place_function(*item) for item in hardware.places.items())
    (shaders / "lanes" / "matrices.glsl").write_text(places + (STAND_INS / "matrices.glsl").read_text())

    variants, shipped = {variant.name: variant for variant in build_shaders.variants()}, modules.spirv
    monkeypatch.setattr(
        modules,
        "spirv",
        lambda name: build_shaders.compile_variant(variants[name], shaders) if "_direct" in name else shipped(name),
    )
    device = vg.Device()
    if not device.caps.matrix_shapes or device.caps.subgroup_size > hardware.lanes:
        pytest.skip("needs the coopmat path, and subgroups no wider than the emulated ones")
    claims = {"lane_orders": hardware.order(), "subgroup_size": hardware.lanes, "driver_id": "emulated"}
    device._caps = dataclasses.replace(device.caps, **claims)
    device._poison = True
    device._verdicts |= {"matmul_direct": True, "attention_direct": True}  # their checks' tiles cannot be emulated
    return device
