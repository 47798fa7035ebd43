"""What a node and a coordinator accept, what they refuse, and that they live on after it."""

import contextlib
import re
import socket
import sys
from concurrent.futures import ThreadPoolExecutor

import meshes
import numpy as np
import pytest

import shoal as sh
from shoal import mesh, terminal, train
from shoal.mesh.collectives.zeromq import ZmqGroup
from shoal.mesh.diagnostics.self_test import check_pipeline
from shoal.mesh.transport import auth, messages, zmq_links
from shoal.mesh.transport.addresses import parse_address
from shoal.mesh.transport.zmq_links import Frame, Kind, Links
from shoal.system.polling import deadline_after


def scaling(name="scaling", weights=None):
    graph = sh.Graph(name)
    graph.set_outputs(x=graph.input("x", 2) * graph.param("w", 2, value=weights))
    return graph


def test_the_printed_command_joins_and_the_token_is_kept(start, tmp_path):
    def check(address):
        command = [*meshes.SHOAL, "mesh", "check", f"--listen={address}"]
        return start(command, {"XDG_CONFIG_HOME": tmp_path, auth.VARIABLE: ""})

    first = check("127.0.0.1:0")
    _, *words = first.expect("shoal node").split()
    assert re.fullmatch(r"node --peers 127\.0\.0\.1:[1-9]\d* --token [0-9a-f]{32}", " ".join(words))
    start([*meshes.SHOAL, *words])
    assert "Computed rightly  yes" in first.finish()
    assert "Computed rightly  yes" in check(words[2]).finish()
    assert (tmp_path / "shoal" / "token").stat().st_mode & 0o077 == 0


def test_a_wrong_token_is_refused_at_both_ends_and_the_node_lives(node, start):
    stranger = node("stranger", token="f" * 32)
    check = [*meshes.SHOAL, "mesh", "check", f"--peers={node.address}"]
    coordinator = start([*check, f"--token={meshes.TOKEN}"])
    coordinator.expect("its token is wrong")
    stranger.expect("the token is wrong")
    coordinator.stop()
    assert "stranger" in start([*check, f"--token={'f' * 32}"]).finish()


def test_a_node_waits_quietly_between_coordinators(node):
    worker = node("a")
    for _ in range(20):
        node.connect(2).close()
        worker.expect("The coordinator has finished")
    with node.connect(2):
        worker.expect("Joined")
        assert {line.split()[0] for line in worker.err} == {"Looking", "Joined", "The"}


def test_a_listener_that_closes_during_the_handshake_is_not_blamed_on_the_token(node):
    with socket.create_server(parse_address(node.address)) as closing:
        worker = node("a")
        closing.settimeout(meshes.PATIENCE)
        with closing.accept()[0] as caller:
            assert caller.recv(1)
    with node.connect(2):
        worker.expect("Joined")
        assert not any("error" in line for line in worker.err)


def test_a_node_that_dials_a_closing_coordinator_waits_for_the_next(node, monkeypatch):
    worker, parts, shut, callers = node("a"), zmq_links._parts, ZmqGroup._shut, set()

    def noting_the_caller(listener):
        found = parts(listener)
        callers.add(bytes(found[0]))
        return found

    def once_the_node_has_dialled_again(group):
        meshes.eventually(lambda: len(callers) > 1)
        shut(group)

    monkeypatch.setattr(zmq_links, "_parts", noting_the_caller)
    monkeypatch.setattr(ZmqGroup, "_shut", once_the_node_has_dialled_again)
    node.connect(2).close()
    worker.expect("The coordinator has finished")
    with node.connect(2):
        worker.expect("Joined")
        assert not any("error" in line for line in worker.err)


def test_waiting_ends_with_what_to_try(node):
    with pytest.raises(sh.ShoalError, match=f"only 1 of 2 ranks .* --peers {node.address}"):
        node.connect(2, wait=0)


def test_uris_resolve_only_within_shared_folders(node, tmp_path):
    (shared := tmp_path / "shared").mkdir()
    for path in (shared / "w.npy", tmp_path / "secret.npy", tmp_path / "shared-not.npy"):
        np.save(path, np.float32([2, 3]))
    (shared / "link.npy").symlink_to(tmp_path / "secret.npy")
    node("a", f"--share={shared}")
    with node.connect(2) as ranks:
        for path in (
            tmp_path / "secret.npy",
            "../secret.npy",
            "%2E%2E/absent.npy",
            "link.npy",
            f"{shared}-not.npy",
        ):
            with pytest.raises(sh.ShoalError, match=r"rank 1 \(a\) refuses: .* outside the folders"):
                ranks.pipeline([mesh.Stage(scaling(), {"w": f"file://{path}"})])
        with pytest.raises(sh.ShoalError, match="does not match any param"):
            ranks.pipeline([mesh.Stage(scaling(), {"w": "file://w.npy#[:1]"})])
        for path in ("w.npy", shared / "w.npy"):
            pipeline = ranks.pipeline([mesh.Stage(scaling(), {"w": f"file://{path}"})])
            assert pipeline.run({"x": [1, 10]})[0].tolist() == [2, 30]
            assert pipeline.placement[0].pushed_bytes == 0


def test_a_fixed_node_serves_its_stage_and_nothing_else(node, tmp_path):
    sh.save(own := scaling("own", [2, 3]), tmp_path / "own.shoal")
    node("fixed", f"--stage={tmp_path / 'own.shoal'}", "--rank=1", apart=True)
    node("free", apart=True)
    other, loss = mesh.Stage(scaling("own", [5, 7])), sh.Graph()
    loss.set_outputs((loss.input("x", "batch") * loss.param("w", (), value=1)).mean())
    with node.connect(3) as ranks:
        assert [each.role for each in ranks.nodes] == ["coordinator", "fixed", "worker"]
        assert {each.devices for each in ranks.nodes} == {tuple(x.name for x in sh.devices() if x.available)}
        with pytest.raises(sh.ShoalError, match="serves only the stage 'own', and this is another"):
            ranks.pipeline([other, other])
        with pytest.raises(sh.ShoalError, match="does not train"):
            ranks.train(mesh.Job(loss, train.SGD(0.1), {"x": [1.0]}, 1, 1))
        assert not list(tmp_path.glob("*/weights"))
        for graph in (own, sh.load(tmp_path / "own.shoal")):
            pipeline = ranks.pipeline([other, mesh.Stage(graph)])
            assert (pipeline.placement[1].node, pipeline.placement[1].pushed_bytes) == ("fixed", 0)
            assert pipeline.run({"x": [1, 1]})[0].tolist() == [10, 21]


def test_bad_requests_are_refused_and_the_node_serves_on(node):
    offer = messages.Offer("stage", "", None, 0, {}, {})
    escaping = {"w": messages.Content("../../token", sh.ir.DType.uint8, (1,))}
    node("a")
    with node.connect(2) as ranks:
        crew = ranks.crew
        for request, tensors, complaint in (
            (messages.Train(), {}, "out of turn"),
            (messages.Done(), {}, "malformed"),
            (messages.Describe, b"not a message", "malformed"),
            (messages.Offer("stage", "", None, 2**60, {}, {}), {}, "needs .* of memory"),
            (messages.Offer("stage", "", None, 0, escaping, {}), {}, "is not a digest"),
            (messages.Push(), {"0" * 64: np.ones(3, np.uint8)}, "does not match its digest"),
            (messages.LoadStage('{"name": 1}', (), 0), {}, "its graph is malformed"),
        ):
            crew.ask(1, offer)
            crew.answer(1, messages.Acceptance)
            with pytest.MonkeyPatch.context() as patch:
                if isinstance(tensors, bytes):
                    patch.setattr("shoal.mesh.collectives.process_group.pack", lambda record, raw: raw)
                crew.ask(1, request, tensors)
            with pytest.raises(sh.ShoalError, match=f"refuses: .*{complaint}"):
                crew.answer(1, messages.Done)
        assert check_pipeline(ranks, 2).passed


def polled(ends, late):
    assert not late()
    return ends.poll()


def test_bad_frames_are_refused_with_the_reason_and_the_node_serves_the_next(node):
    def header(version=messages.PROTOCOL, kind=Kind.DATA, size=1):
        return zmq_links._HEADER.pack(version, kind, messages.Channel.REQUEST, 0, 1, 7, size)

    worker, backlog, late = node("a"), [], deadline_after(meshes.PATIENCE)
    with contextlib.closing(Links(meshes.TOKEN, print)) as ends:
        ends.listen(parse_address(node.address))
        for parts, complaint in (
            ([b"rubbish"], "malformed"),
            ([header(kind=99), b""], "malformed"),
            ([header(version=1), b""], f"protocol version 1 cannot talk to version {messages.PROTOCOL}"),
            ([header(), bytes(zmq_links.PIECE + 1)], "over the limit"),
            ([header(size=1), b"xx"], "does not fit its message"),
            ([header(size=2**60), b"x"], "too large for this machine's memory"),
        ):
            while not (
                hellos := [link for link, event in backlog if getattr(event, "kind", None) is Kind.HELLO]
            ):
                backlog += polled(ends, late)
            backlog.clear()
            welcome = messages.Welcome(1, 7, ("mock", "a"), (None, None))
            ends.send(link := hellos[0], Frame(Kind.WELCOME, messages.pack(welcome)))
            worker.expect("Joined mock")
            link.socket.send_multipart([link.identity, *parts])
            worker.expect(complaint)
            while link.lost is None:
                backlog += polled(ends, late)
            assert complaint in link.lost
    with node.connect(2) as ranks:
        assert check_pipeline(ranks, 2).passed


def test_a_coordinator_turns_away_nodes_that_do_not_fit_and_goes_on(node):
    def refusal(hello):
        with contextlib.closing(Links(meshes.TOKEN, print)) as ends:
            link = ends.dial(parse_address(node.address), patient=True)
            ends.send(link, Frame(Kind.HELLO, messages.pack(hello)))
            late = deadline_after(meshes.PATIENCE)
            while link.lost is None:
                polled(ends, late)
            return link.lost

    with ThreadPoolExecutor(1) as thread:
        connecting = thread.submit(node.connect, 2, wait=meshes.PATIENCE)
        assert "there is no rank 2" in refusal(messages.Hello("b", 2, None))
        assert "printable" in refusal(messages.Hello("\x1b[2J", None, None))
        assert "malformed" in refusal(messages.Done())
        node("a")
        with connecting.result() as ranks:
            assert "already has its 2 ranks" in refusal(messages.Hello("b", None, None))
            assert check_pipeline(ranks, 2).passed


def test_words_from_the_network_stay_text_and_are_rationed(capsys):
    assert Frame(Kind.FAULT, b"\x1b[2J\xff").text == "\\x1b[2J\N{REPLACEMENT CHARACTER}"
    say = terminal.rate_limited(terminal.say)
    for number in range(100):
        say(f"\a{number}")
    assert capsys.readouterr().err.split() == [f"\\x07{number}" for number in range(20)]


def test_local_nodes_import_nothing_from_the_users_folder(tmp_path, monkeypatch):
    (tmp_path / "typer.py").write_text("raise SystemExit('this is not the library')")
    monkeypatch.chdir(tmp_path)
    mesh.connect(2, local=True, threads=1).close()


def test_more_local_ranks_than_the_memory_holds_are_refused(monkeypatch):
    monkeypatch.setattr("shoal.system.memory.usable_memory", lambda: 100 << 20)
    with pytest.raises(sh.ShoalError, match="starting 2 ranks here needs"):
        mesh.connect(2, local=True)


def test_a_slow_compile_is_not_a_lost_node_and_an_idle_node_sleeps(node, start):
    slow = f"""
import ctypes, sys, time
from shoal import Session, cli
compile = Session.compile
def slowly(self, graph):
    before = time.process_time()
    time.sleep(2)
    print("idle", time.process_time() - before, flush=True)
    for _ in range({zmq_links.SILENCE_SECONDS:.0f}):
        ctypes.PyDLL(None).sleep(1)  # this holds the GIL, as LLVM does
    return compile(self, graph)
Session.compile = slowly
cli.main()
"""
    worker = start([sys.executable, "-c", slow, "node", f"--peers={node.address}", f"--token={meshes.TOKEN}"])
    with node.connect(2) as ranks:
        assert check_pipeline(ranks, 2).passed
    assert float(worker.expect("idle", "out").split()[1]) < 0.05
