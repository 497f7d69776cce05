"""The reading of assembly that scripts/anv and scripts/loops rely on."""

import json

import pytest

from tests.compilers import loops
from tests.compilers.families import FAMILIES
from tests.compilers.report import RECORD, regressions

# A loop over passes, round one that loads, round one that only multiplies.
AMD = """BB0:
\tscratch_store_b32 off, v1, off
BB1:
\tv_fma_f32 v0, v1, v2, v0
BB2:
\tglobal_load_b128 v[4:7], v3, s[0:1]
\tscratch_load_b32 v1, off, off
BB3:
\tds_load_b32 v2, v3
\tv_dual_fmac_f32 v0, v1, v2 :: v_dual_fmac_f32 v5, v6, v7
\tv_wmma_f32_16x16x16_f16 v[8:15], v[16:23], v[24:31], v[8:15]
\ts_cbranch_scc1 BB3
\ts_waitcnt vmcnt(0)
\ts_cbranch_scc0 BB2
\tglobal_store_b32 v3, v0, s[0:1]
\ts_branch BB1
"""
INTEL = """LABEL0:
send(16)        g1UD            g2UD            nullUD
                ugm MsgDesc: ( load, a64, d32, V4, L1STATE_L3MOCS dst_len = 4, src0_len = 2, src1_len = 0 flat )
send(1)         g3UD            g4UD            nullUD
                ugm MsgDesc: ( load, a32, d32, V16, transpose, L1STATE_L3MOCS dst_len = 1, src0_len = 1, ss )
send(8)         g5UD            g6UD            nullUD
                hdc0 MsgDesc: (DC OWORD block read, bti 253, owords = 2, aligned = 0) mlen 1
sync nop(1)                     null<0,1,0>UB
(+f0.0) mad(16) g7<1>F          g1<8,8,1>F      g3<8,8,1>F      g5<1,1,1>F
(-f0.0) while(16) JIP:  LABEL0
mov(16)         g8<1>F          g7<1,1,0>F
"""


@pytest.mark.parametrize(
    ("driver", "assembly", "counts"),
    [
        ("radv", AMD, {"load": 1, "scratch": 1, "shared": 1, "vector": 1, "matrix": 1, "scalar": 2, "wait": 1}),
        ("anv", INTEL, {"load": 1, "scratch": 2, "wait": 1, "vector": 2}),
        ("anv", "mov(16) g8<1>F g7<1,1,0>F", {}),
    ],
)
def test_the_main_loop_is_the_one_that_streams_the_operands(driver, assembly, counts):
    assert loops.count(driver, loops.main_loop(driver, assembly)) == counts


@pytest.mark.parametrize(
    ("changes", "is_worse"),
    [
        ({"vector": 4.1}, False),
        ({"vector": 2.0, "waves": 16}, False),
        ({"vector": 4.2}, True),
        ({"scratch": 0.01}, True),
        ({"waves": 7}, True),
        ({"for each": "matrix"}, True),
        ({"work": "new"}, True),
    ],
)
def test_only_a_worse_or_an_unrecorded_figure_fails(changes, is_worse):
    old = {"family": "rdna3", "work": "a product", "for each": "multiply-add", "vector": 4.0, "scratch": 0, "waves": 8}
    assert bool(regressions([old | changes], [old])) == is_worse


def test_the_record_has_every_family():
    assert {row["family"] for row in json.loads(RECORD.read_bytes())["rows"]} == set(FAMILIES)
