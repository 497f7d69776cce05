"""Vulkan's two-call lists, from a driver that fails or changes its mind between the calls."""

import pytest

import vkgemm as vg
from tests.support.driver_faults import failing
from vkgemm._runtime.binding import NULL, enumerated, lib


def driver(*lengths):
    """Its list has each of these lengths in turn, one for each call."""
    remaining = iter(lengths)

    def function(count, items):
        length = next(remaining)
        count[0] = length if items == NULL else min(count[0], length)
        for i in range(count[0] if items != NULL else 0):
            items[i] = 10 + i
        return lib.VK_INCOMPLETE if count[0] < length else lib.VK_SUCCESS

    return function


@pytest.mark.parametrize(("lengths", "expected"), [((3, 1), [10]), ((1, 2, 2, 2), [10, 11]), ((0,), []), ((2, 0), [])])
def test_the_list_is_as_the_last_call_gave_it(lengths, expected):
    assert list(enumerated("uint32_t", driver(*lengths))) == expected


def test_a_list_that_never_settles_is_an_error():
    with pytest.raises(vg.VkgemmError, match="keeps changing"):
        enumerated("uint32_t", driver(*range(1, 100)))


def test_a_driver_that_fails_to_list_its_devices_counts_as_none():
    with failing("vkEnumeratePhysicalDevices", "VK_ERROR_INITIALIZATION_FAILED"):
        assert vg.devices() == []
        with pytest.raises(vg.NoDeviceError, match="VK_ERROR_INITIALIZATION_FAILED"):
            vg.Device()


def test_a_failure_to_list_extensions_is_an_error():
    with (
        failing("vkEnumerateDeviceExtensionProperties", "VK_ERROR_OUT_OF_HOST_MEMORY"),
        pytest.raises(vg.OutOfMemoryError),
    ):
        vg.Device()
