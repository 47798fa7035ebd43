"""`Session("auto")`, on pretended cards that compute with NumPy and whose figures the tests write."""

import json
import subprocess
import sys
import types
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from plans import blocks, device
from support import assert_close

import shoal as sh
from shoal import backends, mesh
from shoal.backends.base import Device, require_dtypes
from shoal.backends.reference import ReferenceBackend
from shoal.cli import main
from shoal.ir import DType
from shoal.mesh.diagnostics.self_test import check_training
from shoal.plan.cost import calibration_cache
from shoal.plan.cost.hardware import Machine

RNG = np.random.default_rng(0)
GRAPH, LARGE = blocks(2, 64, RNG), {"batch": 1 << 20}


@pytest.fixture
def cards(monkeypatch, tmp_path):
    """`add` plugs one in. `compiled` lists the card of each graph, and `looks` counts the probes."""
    monkeypatch.setattr("shoal.plan.cache_folder", lambda: tmp_path)

    class Card(ReferenceBackend):
        @classmethod
        def devices(cls, family):
            cards.looks += 1
            return cards.members

        def compile(self, graph):
            require_dtypes(graph, self.device())
            cards.compiled.append(self.device().name)
            return super().compile(graph)

    def add(gflops=1e5, memory=1 << 40, calibrated=True, **fields):
        cards.members.append(card := Device(f"card:{len(cards.members)}", "a card", **fields))
        figures = device(gflops, gflops, name=card.name, description="a card", round_trip_seconds=1e-4)
        if calibrated:
            calibration_cache.save(card, Machine(card.name, memory, figures))

    cards = types.SimpleNamespace(add=add, members=[], compiled=[], looks=0)
    monkeypatch.setitem(sys.modules, "shoal.backends.card", types.SimpleNamespace(Card=Card))
    monkeypatch.setitem(backends._FAMILIES, "card", backends._Family("card", "Card", "numpy", "cards"))
    return cards


def assert_right(program):
    inputs = {"x": RNG.normal(size=(5, 64))}
    assert_close(program.run(inputs), sh.Session("reference").compile(GRAPH).run(inputs))


def test_with_only_a_cpu_it_neither_calibrates_nor_imports_the_planner():
    script = """
import sys, shoal
assert shoal.Session("auto").device == "cpu"
assert not [name for name in sys.modules if name.startswith("shoal.plan.")]
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize("kind", [{"calibrated": False}, {"software": True}, {"alias_of": "cpu"}])
def test_an_uncalibrated_or_software_device_is_not_even_opened(cards, kind):
    cards.add(**kind)
    session = sh.Session()
    session.compile(GRAPH, LARGE)
    assert (session.device, session.plan, cards.looks) == ("cpu", None, 0)


def test_each_graph_goes_where_it_is_fastest_and_a_card_is_opened_only_for_use(cards):
    cards.add()
    session = sh.Session()
    session.compile(GRAPH, {"batch": 1})
    assert (session.device, cards.looks) == ("cpu", 0)
    session.compile(GRAPH)
    assert session.device == "cpu" and "'batch' has no hint" in session.plan.reason
    assert_right(session.compile(GRAPH, LARGE))
    assert (session.device, cards.compiled) == ("card:0", ["card:0"])
    assert sh.Session().device == "card:0" and sh.Session("cpu").device == "cpu"


@pytest.mark.parametrize("command", ["run", "bench --runs 1", "inspect"])
def test_the_commands_plan_for_their_sizes(cards, tmp_path, capsys, command):
    cards.add()
    sh.save(GRAPH, path := tmp_path / "model.shoal")
    for batch, expected in ((1, "cpu"), (4096, "card:0")):
        with pytest.raises(SystemExit, match="0"):
            main([*command.split(), str(path), f"--dim=batch={batch}", "--json"])
        assert json.loads(capsys.readouterr().out)["device"] == expected


def test_a_rank_trains_on_the_device_that_it_reports_whatever_auto_did_last(cards):
    cards.add()
    with mesh.connect(1) as ranks:
        ranks.session.compile(GRAPH, {"batch": 1})
        report = check_training(ranks)
    assert report.passed and report.ranks[0].device == ranks.nodes[0].device == "card:0"
    assert set(cards.compiled) == {"card:0"}


def test_a_card_that_is_gone_changed_too_small_or_refuses_is_passed_over(cards):
    cards.add(4e5), cards.add(3e5), cards.add(2e5, lacks=(DType.float32,)), cards.add(1e5, memory=1000)
    cards.members[:2] = [Device("card:1", "another model")]
    session = sh.Session()
    assert_right(session.compile(GRAPH, LARGE))
    assert (session.device, cards.compiled) == ("cpu", [])


def test_products_are_sharded_over_cards_where_that_pays(cards, monkeypatch):
    cards.add(1e3), cards.add(1e3)
    session, graph = sh.Session(), blocks(1, 1024, RNG)
    program = session.compile(graph, {"batch": 4096})
    assert (
        set(cards.compiled) == {"card:0", "card:1"} and "2 of its products in shards" in session.plan.reason
    )
    inputs = {"x": RNG.normal(size=(7, 1024))}
    assert_close(outputs := program.run(inputs), sh.Session("reference").compile(graph).run(inputs))

    (ended := ThreadPoolExecutor()).shutdown()  # as all are, once the main thread has ended
    monkeypatch.setattr("shoal.plan.multi_device._threads", lambda process: ended)
    assert_close(program.run(inputs), outputs, 0)


def test_a_model_that_no_one_card_holds_runs_on_two_in_turn(cards):
    cards.add(memory=9 << 20), cards.add(memory=9 << 20)
    session, graph = sh.Session(), blocks(2, 1024, RNG)
    program = session.compile(graph, {"batch": 32})
    assert (session.plan.chosen.layout, cards.compiled) == ("1,2", ["card:0", "card:1"])
    inputs = {"x": RNG.normal(size=(2, 1024))}
    assert_close(program.run(inputs), sh.Session("reference").compile(graph).run(inputs))
