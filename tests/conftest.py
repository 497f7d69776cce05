import tempfile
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


def pytest_configure(config):
    """No test reads or writes the user's tuning file, nor does any process that a test starts."""
    cache, patch = tempfile.TemporaryDirectory(prefix="vkgemm-tests-"), pytest.MonkeyPatch()
    patch.setenv("VKGEMM_CACHE_DIR", cache.name)
    config.add_cleanup(cache.cleanup)
    config.add_cleanup(patch.undo)


def markers_left_out(config):
    return [] if config.getoption("rare_cases") else ["rare"] if config.getoption("thorough") else ["thorough", "rare"]


def pytest_report_header(config):
    if markers := markers_left_out(config):
        return f"not collected: the tests marked {' or '.join(markers)} (see --thorough and --rare-cases)"


@pytest.hookimpl(wrapper=True)
def pytest_pycollect_makeitem(collector, name):
    """A slow test is collected only if a flag asks for it, or an argument names it."""
    made = yield
    if not isinstance(made, list) or any(f"::{name}" in argument for argument in collector.config.args):
        return made
    return [item for item in made if not any(map(item.get_closest_marker, markers_left_out(collector.config)))]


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


@pytest.fixture
def peak_memory():
    tracemalloc.start()
    yield lambda: tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
