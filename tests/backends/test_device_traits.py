"""Code outside `backends` checks a device's traits, and never its name."""

import ast
import re
from pathlib import Path

import pytest

from shoal import backends
from shoal.backends import DeviceTraits, device_traits

PACKAGE = Path(backends.__file__).parents[1]
DEVICE_NAME = re.compile(rf"({'|'.join([*backends._FAMILIES, 'wasm'])})(:\d*)?")
PYTORCH_DEVICE = re.compile(r"\.device\.type\b")


def is_device_name(node):
    return isinstance(node, ast.Constant) and bool(DEVICE_NAME.fullmatch(str(node.value)))


def device_name_checks(source):
    """Yield each comparison, match pattern, prefix test or lookup table that uses a device's name."""
    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.Compare():
                operands = [node.left, *node.comparators]
                operands += [x for operand in operands for x in getattr(operand, "elts", [])]
            case ast.MatchValue(value=value):
                operands = [value]
            case ast.Call(func=ast.Attribute(attr="startswith" | "endswith")):
                operands = node.args
            case ast.Tuple(elts=names) | ast.List(elts=names) | ast.Set(elts=names) | ast.Dict(keys=names):
                operands = names if all(map(is_device_name, names)) else []
            case _:
                continue
        if any(map(is_device_name, operands)) and not PYTORCH_DEVICE.search(text := ast.unparse(node)):
            yield text


@pytest.mark.parametrize(
    "source",
    [
        'device.name != "cpu"',
        'family in ("cuda", other)',
        'GPUS = ("cuda", "rocm")',
        'SPEEDS = {"mlx": 1}',
        'name.startswith("cuda:")',
        'match name:\n case "webgpu": pass',
    ],
)
def test_each_kind_of_name_check_is_detected(source):
    assert list(device_name_checks(source))


def test_no_code_outside_the_back_ends_tests_a_devices_name():
    paths = [path for path in PACKAGE.rglob("*.py") if not path.is_relative_to(PACKAGE / "backends")]
    found = {str(path.relative_to(PACKAGE)) for path in paths if any(device_name_checks(path.read_text()))}
    assert not found, "ask `backends.device_traits` instead"


def test_traits_are_known_of_devices_that_this_machine_lacks():
    assert device_traits("cpu") == DeviceTraits(is_host=True, native_all_reduce=True)
    assert device_traits("reference") == DeviceTraits(is_reference=True)
    assert device_traits("cuda:7") == device_traits("rocm") == DeviceTraits(gpu_collectives=True)
    assert device_traits("webgpu") == device_traits("abacus:1") == DeviceTraits()
