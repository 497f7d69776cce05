"""`Kernel`: a user's shader among vkgemm's own."""

import shutil
import subprocess
from random import Random

import numpy as np
import pytest

import vkgemm as vg
from examples.own_format import __main__ as example
from tests.support.views import assert_same, small_integers

pytestmark = pytest.mark.skipif(not shutil.which("glslc"), reason="needs glslc: run scripts/run --shader-tools pytest")

HEAD = """#version 460
#extension GL_EXT_buffer_reference : require
#extension GL_EXT_shader_explicit_arithmetic_types : require
layout(buffer_reference, buffer_reference_align = 4) buffer Floats { float at[]; };
"""
LINE = """
layout(local_size_x_id = 3) in;
layout(constant_id = 0) const float SHIFT = 0;
layout(constant_id = 1) const int SIGN = 1;
layout(push_constant) uniform Arguments { Floats x, y; uint count; vec2 line; };
void main() {
    uint i = gl_GlobalInvocationID.x;
    if (i < count) y.at[i] = SIGN * (x.at[i] * line.x + line.y) + SHIFT;
}
"""


def compiled(source, *options):
    command = ["glslc", "--target-env=vulkan1.2", *options, "-fshader-stage=compute", "-", "-o", "-"]
    return subprocess.run(command, input=(HEAD + source).encode(), stdout=subprocess.PIPE, check=True).stdout


def with_arguments(members, body="y.at[0] = 1;", size="local_size_x = 1"):
    return compiled(f"layout({size}) in; layout(push_constant) uniform A {{ {members} }}; void main() {{ {body} }}")


@pytest.fixture(scope="module")
def line():
    return vg.Kernel(compiled(LINE), writes=["y"], constants={3: 32}, name="line")


@pytest.mark.parametrize("options", [(), ("-O",), ("--target-env=vulkan1.3",)])
def test_numbers_constants_and_views_reach_the_shader(device, tmp_path, options):
    (tmp_path / "line.spv").write_bytes(compiled(LINE, *options))
    kernel = vg.Kernel(tmp_path / "line.spv", writes=[1], constants={3: 16, 0: 0.5, 1: -1})
    host, y = small_integers(50), vg.zeros(50)
    for slope in (2, 3):
        kernel(3, vg.asarray(host)[5:], y[1:], 40, (slope, 1))
        assert_same(y, np.pad(0.5 - (host[5:45] * slope + 1), (1, 9)))


def test_it_is_ordered_among_other_calls_in_a_graph_and_a_profile(device, line):
    x, y = vg.zeros(64), vg.zeros(64)
    with device.capture() as graph:
        line(2, x + 1, y, 64, (2, 0))
        line(0, x, y, 64, (9, 9))
        total = y.sum()
    for value in (1, 4):
        x[...] = value
        with device.profile() as profile:
            graph.replay()
        assert total.item() == 128 * (value + 1)
    assert "line" in str(profile)


def test_a_product_sees_weights_that_it_wrote(device, line):
    """The product keeps the weights' exponents until they are written."""
    x, w = np.ones((1, 64), np.float16), vg.ones((1, 64))
    path = "packed" if device.caps.float16 else None
    assert vg.linear(x, w, path=path, out_dtype=np.float32).item() == 64
    line(2, w, w, 64, (2.0**40, 0))
    assert vg.linear(x, w, path=path, out_dtype=np.float32).item() == 2.0**46


def test_a_workgroup_may_have_several_axes(device):
    body = "y.at[gl_LocalInvocationIndex + 24 * gl_WorkGroupID.z] = gl_LocalInvocationID.y;"
    y = vg.zeros((2, 4, 6))
    vg.Kernel(with_arguments("Floats y;", body, "local_size_x = 6, local_size_y = 4"))((1, 1, 2), y)
    assert_same(y, np.broadcast_to(np.float32([[0], [1], [2], [3]]), y.shape))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: vg.Kernel(LINE.encode()), "not SPIR-V"),
        (lambda: vg.Kernel(compiled(LINE)[:-40]), "cut off"),
        (
            lambda: vg.Kernel(compiled("layout(binding = 0) buffer B { float b; }; void main() { b = 1; }")),
            "descriptors",
        ),
        (lambda: vg.Kernel(with_arguments("uint n; Floats y;")), "start with the arrays"),
        (lambda: vg.Kernel(with_arguments("Floats y; mat2 m;")), "may hold only"),
        (lambda: vg.Kernel(with_arguments("Floats y; vec4 a, b, c, d, e, f, g, h;")), "144 bytes"),
        (lambda: vg.Kernel(compiled(LINE), writes=["z"]), r"some of the arrays \['x', 'y'\]"),
        (lambda: vg.Kernel(compiled(LINE), constants={"SHIFTS": 1}), "no 32-bit specialization constant"),
        (lambda: vg.Kernel(compiled(LINE), constants={"SIGN": 0.5}), "one int"),
        (lambda: vg.Kernel(compiled(LINE), constants={3: 0}), "cannot have the size"),
    ],
)
def test_a_module_that_cannot_be_used_is_refused(make, message):
    with pytest.raises(ValueError, match=message):
        make()


def test_reading_a_damaged_module_raises_nothing_but_value_error():
    module, random, refused = compiled(LINE), Random(0), 0
    for _ in range(300):
        damaged = bytearray(module)
        damaged[random.randrange(len(module))] = random.randrange(256)
        try:
            vg.Kernel(damaged)
        except ValueError:
            refused += 1
    assert 0 < refused < 300


def test_wrong_calls_are_refused(device, line):
    x = vg.zeros(8)
    for error, message, arguments in [
        (TypeError, "takes", (1, x, x)),
        (TypeError, "'x' must be a contiguous Array", (1, np.ones(8), x, 8, (1, 0))),
        (TypeError, "'y' must be a contiguous Array", (1, x, x[::2], 4, (1, 0))),
        (ValueError, "'count' must be one uint", (1, x, x, -1, (1, 0))),
        (ValueError, "'line' must be 2 float", (1, x, x, 8, 1.0)),
        (ValueError, "groups", (-1, x, x, 8, (1, 0))),
        (vg.UnsupportedError, "workgroups on one axis", (2**40, x, x, 8, (1, 0))),
    ]:
        with pytest.raises(error, match=message):
            line(*arguments)
    with pytest.raises(vg.UnsupportedError, match="float64"):
        vg.Kernel(with_arguments("Floats y;", "y.at[0] = float(sqrt(double(y.at[1])));"))(1, x)
    with pytest.raises(vg.UnsupportedError, match="workgroups of"):
        vg.Kernel(compiled(LINE), constants={3: 1 << 20})(1, x, x, 8, (1, 0))


def test_the_example(device, capsys):
    assert example.main() == 0
    assert "error against float64" in capsys.readouterr().out
