"""Device listing and selection, and the `shoal devices` command."""

import json
import subprocess
import sys
import types

import numpy as np
import pytest

import shoal as sh
from shoal import backends, ops
from shoal.backends.base import Device, UnsupportedDtype, require_dtypes
from shoal.backends.reference import Interpreter, ReferenceBackend
from shoal.cli import main
from shoal.ir import DType
from shoal.runtime import op_conformance


@pytest.fixture
def install(monkeypatch):
    """Register a fake `gpu` family as the only accelerator.

    `members` is its list of devices, or the error that listing them raises.
    """

    def install(members, library="numpy", executable=Interpreter):
        class Stub(ReferenceBackend):
            @classmethod
            def devices(cls, family):
                if isinstance(members, Exception):
                    raise members
                return members

            def compile(self, graph):
                require_dtypes(graph, self.device())
                return executable(graph)

        monkeypatch.setitem(sys.modules, "shoal.backends.gpu_stub", types.SimpleNamespace(Stub=Stub))
        family = backends._Family("gpu_stub", "Stub", library, "gpus")
        builtin = {name: backends._FAMILIES[name] for name in ("cpu", "reference")}
        monkeypatch.setattr(backends, "_FAMILIES", {"gpu": family} | builtin)

    return install


@pytest.fixture
def shoal(capsys, monkeypatch):
    """Run `shoal devices` on the first cases of two ops."""
    cases = [case for case in op_conformance.cases() if case.name in ("cast-0", "exp-0")]
    monkeypatch.setattr(op_conformance, "cases", lambda: cases)

    def call(*arguments, status=0):
        with pytest.raises(SystemExit) as exit_info:
            main(["devices", *arguments])
        out, err = capsys.readouterr()
        assert exit_info.value.code == status, err
        return json.loads(out) if "--json" in arguments else out + err

    return call


def test_every_family_is_listed_and_a_missing_one_says_why():
    found = sh.devices()
    families = {"cuda", "rocm", "mlx", "webgpu", "metal", "vulkan", "cpu", "reference"}
    assert {x.family for x in found} == families
    for missing in (x for x in found if not x.available):
        assert missing.install.startswith('pip install ".[')
        with pytest.raises(sh.ShoalError) as error:
            sh.Session(missing.name)
        assert missing.description and missing.description in str(error.value)


def test_a_device_name_gives_that_device_or_an_error(install):
    install([Device("gpu:0", "first"), Device("gpu:1", "second")])
    assert [x.name for x in sh.devices()] == ["gpu:0", "gpu:1", "cpu", "reference"]
    assert [sh.Session(name).device for name in ("gpu", "gpu:1")] == ["gpu:0", "gpu:1"]
    for name in ("gpu:2", "gpu:", "gpu:-1", "gpu:one"):
        with pytest.raises(sh.ShoalError, match="this machine has gpu:0, gpu:1"):
            sh.Session(name)
    for name in ("cpu:1", "Gpu", "", None, 0, ["cpu"]):
        with pytest.raises(sh.ShoalError, match="is not available"):
            sh.Session(name)


@pytest.mark.parametrize(
    ("error", "library", "reason"),
    [
        (ImportError(), "not_a_library", r'not_a_library is not installed. Run pip install "\.\[gpus\]"'),
        (ImportError("libgpu.so is absent"), "numpy", r"cannot be loaded \(libgpu.so is absent\)"),
        (RuntimeError("the driver is too old"), "numpy", "the driver is too old"),
    ],
)
def test_a_missing_device_never_falls_back_to_another(install, shoal, error, library, reason):
    install(error, library)
    assert sh.Session().device == "cpu"
    for name in ("gpu", "gpu:1"):
        with pytest.raises(sh.ShoalError, match=reason):
            sh.Session(name)
    assert shoal().count('pip install ".[gpus]"') == 1
    assert "is not available" in shoal("--check", "--device=gpu", status=1)


def test_auto_skips_software_devices(install, shoal):
    install([Device("gpu", "a rasteriser", software=True)])
    assert (sh.Session().device, sh.Session("gpu").device) == ("cpu", "gpu")
    listed = shoal("--json")["devices"][:2]
    assert [(x["name"], x["software"]) for x in listed] == [("cpu", False), ("gpu", True)]
    assert "in software  a rasteriser" in shoal()


def test_auto_and_cpu_import_no_accelerators_library():
    script = """
import sys, shoal
assert shoal.Session("auto").device == shoal.Session("cpu").device == "cpu"
assert not {"mlx", "wgpu", "cupy"} & {word for name in sys.modules for word in name.split(".")}
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_an_unsupported_dtype_error_names_its_source(install):
    install([Device("gpu", "", lacks=(DType.float64,))])
    with pytest.raises(UnsupportedDtype, match=r"'gpu' has no float64, and '.*' is float64\[2\]"):
        sh.jit(ops.exp, device="gpu")(np.ones(2))
    with pytest.raises(UnsupportedDtype, match=r"the result of cast \(test_devices.py:\d+\) is float64\[2\]"):
        sh.jit(lambda x: x.astype("float64").astype("int8"), device="gpu")(np.ones(2, "f"))


def test_the_check_counts_what_a_device_lacks_and_leaves_out_aliases(install, shoal):
    install([Device("gpu:0", "", lacks=(DType.float64,)), Device("gpu:1", "", alias_of="gpu:0")])
    assert [x["device"] for x in shoal("--check", "--json")["checks"]] == ["gpu:0", "cpu"]
    (check,) = shoal("--check", "--all-dtypes", "--device=gpu", "--json")["checks"]
    assert (check["passed"], check["failed"], check["lacking"], check["lacks"]) == (15, 0, 2, ["float64"])
    assert "2, for want of float64" in shoal("--check", "--all-dtypes", "--device=gpu")


@pytest.mark.parametrize(
    ("fault", "problem"),
    [
        (lambda x: x + x.dtype.type(1), "elements differ, such as"),
        (lambda x: x[:1], "in place of float32[3, 19]"),
        (lambda x: 1 / 0, "ZeroDivisionError"),
    ],
)
def test_the_check_fails_on_a_wrong_answer(install, shoal, fault, problem):
    class Faulty(Interpreter):
        def run(self, inputs, sizes):
            return list(map(fault, super().run(inputs, sizes)))

    install([Device("gpu", "")], executable=Faulty)
    (check,) = shoal("--check", "--device=gpu", "--json", status=1)["checks"]
    assert (check["passed"], check["failed"]) == (0, 4)
    printed = shoal("--check", "--device=gpu", status=1)
    assert problem in printed and "answers differ from the reference on gpu in 4 cases" in printed


def test_inspect_lists_control_flow_as_host_ops(tmp_path, capsys):
    graph = sh.Graph()
    x = graph.input("x", (3,))
    graph.set_outputs(ops.cond(x.sum() > 0, ops.exp, ops.tanh, x))
    sh.save(graph, tmp_path / "m.shoal")
    with pytest.raises(SystemExit, match="0"):
        main(["inspect", str(tmp_path / "m.shoal"), "--json"])
    assert [x["op"] for x in json.loads(capsys.readouterr().out)["host_ops"]] == ["cond"]
