import tracemalloc

import pytest
from hypothesis import settings

import vkgemm as vg

# Seeded, and with no deadline because a first call compiles its pipeline.
settings.register_profile("vkgemm", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("vkgemm")


def pytest_addoption(parser):
    parser.addoption("--thorough", action="store_true", help="add the slower tests that CI runs")
    parser.addoption("--rare-cases", action="store_true", help="run every test and every conformance case")


def pytest_collection_modifyitems(config, items):
    left_out = {"thorough": "--thorough", "rare": "--rare-cases"}
    if config.getoption("rare_cases"):
        return
    if config.getoption("thorough"):
        del left_out["thorough"]
    for item in items:
        for marker, option in left_out.items():
            if item.get_closest_marker(marker):
                item.add_marker(pytest.mark.skip(reason=f"left out to save time: pass {option}"))


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """No test reads or writes the user's tuning file, nor does any process that a test starts."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("VKGEMM_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def device(private_cache):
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


@pytest.fixture
def peak_memory():
    tracemalloc.start()
    yield lambda: tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
