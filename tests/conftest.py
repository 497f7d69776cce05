import pytest
from hypothesis import settings

import vkgemm as vg

# Seeded, and with no deadline because a first call compiles its pipeline.
settings.register_profile("vkgemm", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("vkgemm")


@pytest.fixture(scope="session")
def device():
    """The default device. With no driver this is an error, never a skip."""
    device = vg.default_device()
    device._poison = True
    return device


@pytest.fixture(autouse=True)
def no_validation_errors(request):
    device = request.getfixturevalue("device") if "device" in request.fixturenames else None
    yield
    if device is not None:
        messages = device._validation_messages[:]
        device._validation_messages.clear()
        assert not messages
