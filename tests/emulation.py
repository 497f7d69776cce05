"""A device on which the kernels that need NVIDIA's lane layout run, slowly, on emulated_lanes.glsl."""

import dataclasses
import re
import shutil
from pathlib import Path

import pytest

import build_shaders
import vkgemm as vg
from vkgemm._core import modules
from vkgemm._core.caps import LaneOrders

REPLACEMENTS = {
    "gl_SubgroupInvocationID": "LANE",
    "gl_SubgroupID": "SUBGROUP",
    "gl_SubgroupSize": "32",
    "subgroupElect()": "(LANE == 0)",
    "subgroupAdd": "emulatedAdd",
    "subgroupMax": "emulatedMax",
    "subgroupShuffleXor": "emulatedShuffleXor",
    "subgroupBarrier": "barrier",
}


def emulated_device(folder, monkeypatch):
    if not shutil.which("glslc"):
        pytest.skip("needs glslc: run scripts/run --shader-tools pytest")
    shaders = shutil.copytree(build_shaders.SHADERS, folder / "shaders")
    for path in [*shaders.glob("*_direct.comp"), *shaders.glob("*/*.glsl")]:
        text = path.read_text()
        for real, emulated in REPLACEMENTS.items():
            text = text.replace(real, emulated)
        path.write_text(text)
    with (shaders / "lib" / "common.glsl").open("a") as common:
        common.write(Path(__file__).with_name("emulated_lanes.glsl").read_text())
    fragments = shaders / "lib" / "fragments.glsl"
    fragments.write_text("\n".join(re.findall(r"^layout.*", fragments.read_text(), re.MULTILINE)))

    variants, shipped = {variant.name: variant for variant in build_shaders.variants()}, modules.spirv
    monkeypatch.setattr(
        modules,
        "spirv",
        lambda name: build_shaders.compile_variant(variants[name], shaders) if "_direct" in name else shipped(name),
    )
    device = vg.Device()
    if not device.caps.matrix_shapes or device.caps.subgroup_size > 32:
        pytest.skip("needs the coopmat path, and subgroups of at most 32 lanes")
    device._caps = dataclasses.replace(device.caps, lane_orders=LaneOrders(0x76543210, 0x3210, 0x3210, 0x3210))
    device._poison = True
    device._verdicts |= {"matmul_direct": True, "attention_direct": True}  # their checks' tiles cannot be emulated
    return device
