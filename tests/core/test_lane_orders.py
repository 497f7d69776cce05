"""What the probe makes of a driver's report, and which orders the direct kernels take."""

import json

import numpy as np
import pytest

from tests.support.lane_orders import HARDWARE
from tests.support.records import RECORDS
from vkgemm._core.caps import Caps
from vkgemm._core.lanes import Placement
from vkgemm._engine.lanes import UNWRITTEN, placements_in
from vkgemm._plan.atom import atom_of


def report_of(hardware):
    """As find_lanes.comp would write it."""
    m, n, k = hardware.shape
    places = 16 * np.arange(16)[:, None] + np.arange(16)
    product = np.zeros((16, 16), int)
    product[:m, :n] = (places**2 % 11 - 5)[:m, :k] @ (places**2 % 13 - 6)[:k, :n]
    sums = np.array(hardware.places["SUMS"])
    report = np.full((hardware.lanes, 4, 16), UNWRITTEN)
    for i, values in enumerate((*hardware.places.values(), product.ravel()[sums] + np.arange(sums.shape[1]))):
        report[:, i, : len(values[0])] = values
    return report


@pytest.mark.parametrize("hardware", HARDWARE.values(), ids=HARDWARE)
def test_each_gpus_order_is_found_and_suits_the_kernels(hardware):
    order = hardware.order()
    assert placements_in(report_of(hardware), hardware.shape) == [order.a, order.b, order.sums]
    assert atom_of(order).lanes == hardware.lanes


@pytest.mark.parametrize("list_number", range(4))
def test_a_report_with_one_odd_lane_or_one_wrong_product_gives_no_order(list_number):
    report = report_of(HARDWARE["nvidia"])
    report[7, list_number, :2] = report[7, list_number, :2] + 1
    assert placements_in(report, (16, 8, 16)) is None


def test_a_report_that_was_never_written_gives_no_order():
    assert placements_in(np.full((32, 4, 16), UNWRITTEN), (16, 8, 16)) is None


def test_an_order_in_which_no_lane_keeps_to_a_row_is_refused():
    scattered = Placement((1, 2, 4, 8, 16), (32, 64, 128))
    assert atom_of(HARDWARE["rdna4-32"].order()._replace(a=scattered, b=scattered.transposed())) is None


def test_the_order_that_release_c1d8aec_stored_is_nvidias():
    stored = RECORDS["nvidia-hopper"].to_json() | {"lane_orders": [0x76543210, 0x3210, 0x3210, 0x3210]}
    caps = Caps.from_json(stored)
    assert caps.lane_orders == HARDWARE["nvidia"].order()
    assert Caps.from_json(json.loads(json.dumps(caps.to_json()))) == caps
