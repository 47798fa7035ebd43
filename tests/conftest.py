import dataclasses
import gc
import os
import signal

import pytest
from support import ACCELERATORS, CHOSEN_DEVICES, require_device

from shoal.backends.base import UnsupportedDtype
from shoal.backends.cpu import target_machine
from shoal.errors import ShoalError

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
# A shell's background job ignores Ctrl-C, and the processes that tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Tests neither read nor fill the user's kernel cache."""
    os.environ["SHOAL_CACHE_DIR"] = str(tmp_path_factory.mktemp("kernels"))


def pytest_configure(config):
    config.addinivalue_line("markers", "every_device(but=()): `device` is each accelerator too")
    config.addinivalue_line("markers", "real_model: downloads a model, so it needs SHOAL_TEST_MODELS=1")


def pytest_runtest_setup(item):
    if item.get_closest_marker("real_model") and not os.environ.get("SHOAL_TEST_MODELS"):
        pytest.skip("it downloads a model: run `make test-models`")


def pytest_collection_finish():
    """Spares the garbage collector its walks through the peers' modules and the tables of cases."""
    gc.freeze()


def pytest_generate_tests(metafunc):
    """`device` is cpu and reference. The mark `every_device` adds the accelerators, less any in `but`."""
    given = [mark.args[0] for mark in metafunc.definition.iter_markers("parametrize")]
    if "device" in metafunc.fixturenames and "device" not in given:
        mark = metafunc.definition.get_closest_marker("every_device")
        names = CHOSEN_DEVICES or ["cpu", "reference", *(ACCELERATORS if mark else ())]
        left_out = mark.kwargs.get("but", ()) if mark else ()
        metafunc.parametrize("device", [name for name in names if name not in left_out], indirect=True)


@pytest.fixture
def device(request):
    require_device(request.param)
    return request.param


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    """A test in float64, say, has nothing to check on a device that says it has none. Nor has one with long
    loops on an old lavapipe, but CI brings a new one."""
    try:
        return (yield)
    except UnsupportedDtype as error:
        if "device" not in item.fixturenames:
            raise
        pytest.skip(str(error))
    except ShoalError as error:
        if "65,535 turns" not in str(error) or os.environ.get("CI"):
            raise
        pytest.skip(str(error))


@pytest.fixture
def schedule_for(monkeypatch):
    """Use another processor's vector width and tiles, in this processor's instructions."""

    def choose(name):
        if name:
            target = dataclasses.replace(
                target_machine.GENERIC[name].target, int8_dot=None, register_constraint=None
            )
            borrowed = dataclasses.replace(target_machine.host_machine(), target=target)
            monkeypatch.setattr(target_machine, "_host_machine", lambda wanted: borrowed)

    return choose
