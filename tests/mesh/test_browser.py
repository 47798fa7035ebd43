"""Tabs of headless Chromium as ranks, and what the coordinator's port refuses."""

import contextlib
import io
import json
import shlex
import socket
import subprocess
import urllib.error
import urllib.request
from urllib.parse import urlsplit

import browsers
import meshes
import numpy as np
import pytest
import websockets
from browsers import Coordinator, with_options
from playwright.sync_api import expect
from support import assert_close, require_program
from websockets.sync.client import connect as dial

import shoal as sh
from shoal import llm, mesh, ops, train
from shoal.cli import main
from shoal.mesh.browser import qr
from shoal.mesh.browser.connection import LARGEST_FRAME, proof_of

MARKUP = "<img src=x onerror=alert(1)>"


@pytest.fixture(scope="module")
def browser():
    with browsers.chromium() as browser:
        yield browser


@pytest.fixture
def phone(browser):
    """A page with storage of its own, in which no script may fail."""
    with browser.new_context(**browsers.PHONE, ignore_https_errors=True) as context:
        errors, page = [], context.new_page()
        page.on("pageerror", lambda error: errors.append(error))
        yield page
        assert errors == []


def dense(name="dense", size=128):
    graph = sh.Graph(name)
    weights = graph.param("w", (size, size), value=np.random.default_rng(0).normal(0, 0.1, (size, size)))
    graph.set_outputs(y=ops.tanh(graph.input("x", ("rows", size)) @ weights))
    return graph


def runs_rightly(pipeline, graph):
    inputs = {"x": np.ones((700, 128), "f")}  # more than one piece, each way
    assert_close(pipeline.run(inputs), sh.Session("reference").compile(graph).run(inputs))


@pytest.mark.parametrize(("world", "training"), [(2, False), (2, True), (3, True)])
def test_mesh_check_passes_with_a_browser(start, phone, world, training):
    options = [f"--world={world}", "--listen=127.0.0.1:0", f"--token={meshes.TOKEN}", *["--train"] * training]
    coordinator = start([*meshes.SHOAL, "mesh", "check", "--browser", "--json", *options], {"COLUMNS": 40})
    node = shlex.split(coordinator.expect("shoal node"))[1:]
    phone.goto(url := browsers.url_in(coordinator.expect("http://")))
    assert urlsplit(url).fragment == meshes.TOKEN and urlsplit(url).netloc in node
    if world == 3:
        coordinator.expect("joined")
        start([*meshes.SHOAL, *node, "--once", "--threads=1"]).finish()
    report = json.loads(coordinator.finish())
    assert report["passed"] and [x["device"] for x in report["nodes"][1:]] == ["wasm", "cpu"][: world - 1]
    figures = report["nodes"][1]["figures"]
    assert figures["device"]["calibration"] == "measured" and not figures["teams"]
    if training:
        assert report["training"]["replicas_agree"] and report["training"]["ranks"][1]["samples"] > 0
    expect(phone.locator("#state")).to_have_text("Finished")
    assert int(phone.inner_text("#runs")) == 16 + 64 * training


def test_mesh_bench_passes_with_a_browser(start, phone):
    options = ["--listen=127.0.0.1:0", f"--token={meshes.TOKEN}", "--repetitions=5", "--json"]
    coordinator = start([*meshes.SHOAL, "mesh", "bench", "--browser", *options])
    phone.goto(browsers.url_in(coordinator.expect("http://")))
    report = json.loads(coordinator.finish())
    assert report["passed"] and report["join"]["through"] == "messages"
    expect(phone.locator("#state")).to_have_text("Finished")
    assert int(phone.inner_text("#runs")) > 0


def test_the_page_shows_its_work_as_text_and_keeps_its_weights_for_the_next_coordinator(phone):
    """Under this name the page has none of the browser's hashes, as on a phone."""
    (address,), graph, asked, spoken = meshes.free_addresses(1), dense(MARKUP), [], []
    phone.context.on("request", lambda request: asked.append(request.url))
    phone.on("websocket", lambda line: line.on("framesent", lambda frame: spoken.append(frame)))
    for downloaded in ("64.0 KiB", "0 B"):
        coordinator = Coordinator(listen=address)
        if phone.url == "about:blank":
            phone.goto(with_options(coordinator.url, name=MARKUP).replace("127.0.0.1", browsers.PLAIN_HOST))
            assert not phone.evaluate("isSecureContext")
        with coordinator.mesh() as ranks:
            runs_rightly(ranks.pipeline([mesh.Stage(graph)]), graph)
            assert (
                coordinator.expect("holds")
                == f"{MARKUP} holds 64.0 KiB of weights, and downloaded {downloaded}"
            )
            shown = {"runs": "1", "state": "Serving", "rank": "1 of 2", "stage": MARKUP, "name": MARKUP}
            for field, text in shown.items():
                expect(phone.locator(f"#{field}")).to_have_text(text)
            assert phone.inner_text("#speed").endswith("GFLOP/s")
            assert phone.locator("#progress").evaluate("bar => bar.value") == 1
            assert (
                phone.evaluate("document.documentElement.scrollWidth") == browsers.PHONE["viewport"]["width"]
            )
    assert {urlsplit(url).netloc for url in asked} == {urlsplit(phone.url).netloc}
    assert spoken and not any(meshes.TOKEN in str(frame) for frame in spoken)


def test_damaged_weights_in_the_browser_are_sent_again(phone):
    damage = """() => new Promise((done) => indexedDB.open("shoal").onsuccess = ({target}) => {
        const change = target.result.transaction("weights", "readwrite");
        change.objectStore("weights").openCursor().onsuccess = ({target: {result}}) =>
            result.update(result.value.fill(7, 0, 4));
        change.oncomplete = done;
    })"""
    coordinator, graph = Coordinator(), dense()
    phone.goto(coordinator.url)
    with coordinator.mesh() as ranks:
        runs_rightly(ranks.pipeline([mesh.Stage(graph)]), graph)
        phone.evaluate(damage)
        runs_rightly(ranks.pipeline([mesh.Stage(graph)]), graph)


def put_to_sleep(page):
    debugger = page.context.new_cdp_session(page)
    debugger.send("Debugger.enable")
    debugger.send("Debugger.pause")


FATES = {
    "its tab was closed": lambda page: page.close(),
    "its tab was (closed|reloaded)": lambda page: page.reload(),
    "it left": lambda page: page.click("#leave"),
    "its tab was silent": put_to_sleep,
}


@pytest.mark.parametrize("reason", FATES)
def test_a_tab_that_goes_is_a_lost_node(reason, phone):
    coordinator, graph = Coordinator(), dense()
    phone.goto(with_options(coordinator.url, name="phone"))
    with coordinator.mesh() as ranks:
        pipeline = ranks.pipeline([mesh.Stage(graph)])
        runs_rightly(pipeline, graph)
        FATES[reason](phone)
        with pytest.raises(sh.ShoalError, match=rf"rank 1 \(phone\) is lost: {reason}"):
            while True:
                pipeline.run({"x": np.ones((1, 128))})
        runs_rightly(ranks.compile(graph), graph)


def test_a_tab_that_is_closed_in_training_ends_the_job(phone):
    coordinator, graph = Coordinator(), sh.Graph()
    misses = graph.input("x", ("rows", 4)) @ graph.param("w", 4, value=np.ones(4))
    graph.set_outputs(loss=ops.square(misses).mean())
    job = mesh.Job(graph, train.SGD(0.1), {"x": np.eye(4, dtype="f")}, batch_size=4, steps=1000)
    phone.goto(coordinator.url)
    with coordinator.mesh() as ranks, pytest.raises(sh.ShoalError, match="is lost: its tab was closed"):
        ranks.train(job, lambda step, metrics: step == 3 and phone.close())


def test_a_tab_can_leave_before_the_mesh_is_whole_and_join_again(phone):
    coordinator = Coordinator(3)
    phone.goto(coordinator.url)
    coordinator.expect("joined: 2 of 3")
    phone.click("#leave")
    coordinator.expect("left before the mesh was whole: it left")
    phone.click("#join")
    phone.context.new_page().goto(coordinator.url)
    with coordinator.mesh() as ranks:
        assert [node.device for node in ranks.nodes[1:]] == ["wasm", "wasm"]
        (late := phone.context.new_page()).goto(coordinator.url)
        expect(late.locator("#detail")).to_contain_text("already has all its ranks")


def generate_and_close(page, name, prompt, count):
    """Greedy tokens with layers in a tab that is closed half way, and those of one machine."""
    coordinator, settings = Coordinator(), {"max_tokens": count, "ignore_eos": True}
    page.goto(coordinator.url)
    with coordinator.mesh() as ranks:
        model, tokens = llm.load(name, mesh=ranks, placement="pipeline", context=128), []
        assert [stage.rank for stage in model.program.placement] == [0, 1]
        assert all(graph.states for graph in model.program.plan.graphs())
        for token in model.generate_ids(prompt, **settings):
            tokens.append(token)
            if len(tokens) == count // 2:
                expect(page.locator("#runs")).to_have_text(str(len(tokens)))
                page.close()
        assert [stage.rank for stage in model.program.placement] == [0]
    return tokens, list(llm.load(name, context=128).generate_ids(prompt, **settings))


def test_a_language_model_carries_on_when_its_tab_is_closed(phone, tmp_path):
    import language_models as tiny

    tokens, expected = generate_and_close(
        phone, tiny.save_folder(tiny.make_module(), tmp_path), [0, 5, 9], 24
    )
    assert tokens == expected and len(set(tokens)) > 4


@pytest.mark.real_model
def test_smollm2_carries_on_when_its_tab_is_closed(phone):
    tokens, expected = generate_and_close(
        phone, "HuggingFaceTB/SmolLM2-135M-Instruct", [6403, 1980, 253, 655], 64
    )
    assert tokens == expected


def test_a_stage_too_large_for_the_browser_is_refused_before_it_is_shipped(phone):
    coordinator, graph = Coordinator(), dense()
    phone.goto(with_options(coordinator.url, memory=12, name="phone"))
    with coordinator.mesh() as ranks:
        refusal = (
            r"rank 1 \(phone\) refuses: the stage needs 16.0 MiB of memory, and this browser has 12.0 MiB"
        )
        with pytest.raises(sh.ShoalError, match=refusal):
            ranks.pipeline([mesh.Stage(dense(size=2048))])
        expect(phone.locator("#detail")).to_contain_text("needs 16.0 MiB")
        assert phone.locator("#work").is_hidden()
        with pytest.raises(sh.ShoalError, match="a browser has only wasm"):
            ranks.pipeline([mesh.Stage(graph, device="cpu")])
        runs_rightly(ranks.pipeline([mesh.Stage(graph)]), graph)


def test_the_port_refuses_all_but_the_page_with_the_token(phone):
    coordinator = Coordinator()
    origin = coordinator.url.partition("/#")[0]

    @contextlib.contextmanager
    def caller(origin=origin, greeting=None):
        with dial(
            coordinator.url.replace("http", "ws").partition("#")[0] + "socket", origin=origin, proxy=None
        ) as line:
            proof = proof_of(meshes.TOKEN, json.loads(line.recv())["challenge"])
            line.send(
                greeting or json.dumps({"proof": proof, "name": "a", "platform": "b", "memory": 1 << 30})
            )
            yield line

    def rest_of(line):
        frames = []
        with contextlib.suppress(websockets.ConnectionClosed):
            while True:
                frames.append(line.recv(meshes.PATIENCE))
        return frames

    for other in ("http://127.0.0.1:1", "null", None):
        with pytest.raises(websockets.InvalidStatus, match="403"), caller(other):
            pass
    coordinator.expect("Refused a browser: its page is from another origin")
    stale = json.dumps({"proof": proof_of(meshes.TOKEN, "0" * 32), "name": "a", "platform": "b", "memory": 1})
    greetings = {
        "token is wrong": stale,
        "not JSON": b"\xff",
        "limit is 2048": "[" * 3000,
        "missing required field": "{}",
    }
    for reason, greeting in (greetings | {"over the limit": bytes(LARGEST_FRAME + 1)}).items():
        with caller(greeting=greeting) as line:
            assert all(json.loads(frame)["state"] == "refused" for frame in rest_of(line))
        assert coordinator.expect(reason).startswith("Refused a browser")
    with contextlib.suppress(websockets.ConnectionClosed), caller() as line:
        line.send(b"\1" * 9999)
        rest_of(line)
    coordinator.expect("Refused a browser: it sent more than it was asked for")
    with caller() as line:
        line.close(1000, "\x1b[2J")
    assert coordinator.expect("[2J").isprintable()
    for path in ("/../site.py", "/page/page.js", "//page.js"):
        with pytest.raises(urllib.error.HTTPError, match="404"):
            urllib.request.build_opener(urllib.request.ProxyHandler({})).open(origin + path)

    phone.goto(origin)
    expect(phone.locator("#detail")).to_contain_text("no token")
    phone.goto(coordinator.url[:-1] + "0")
    expect(phone.locator("#state")).to_have_text("Refused")
    phone.goto(with_options(coordinator.url, name="\x1b[2J"))
    expect(phone.locator("#detail")).to_contain_text("printable characters")
    with socket.create_connection(("127.0.0.1", urlsplit(origin).port)):  # a caller who says nothing
        phone.goto(coordinator.url)
        coordinator.mesh().close()


def test_tls_serves_the_page_while_a_node_uses_the_same_port(phone, tmp_path):
    require_program("openssl")
    request = (
        "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=shoal -keyout key -out cert"
    )
    subprocess.run(["openssl", *request.split()], cwd=tmp_path, check=True, capture_output=True)
    for files, problem in (
        ({"tls_cert": "cert"}, "no certificate with its key"),
        ({"tls_cert": "x"}, "cannot read"),
    ):
        with pytest.raises(sh.ShoalError, match=problem):
            mesh.connect(
                2,
                browser=True,
                listen="127.0.0.1:0",
                token=meshes.TOKEN,
                tls_cert=tmp_path / files["tls_cert"],
            )
    coordinator, graph = (
        Coordinator(3, local=True, tls_cert=tmp_path / "cert", tls_key=tmp_path / "key"),
        dense(),
    )
    assert coordinator.url.startswith("https://")
    phone.goto(coordinator.url)
    with coordinator.mesh() as ranks:
        assert [node.device for node in ranks.nodes] == ["cpu", "cpu", "wasm"]
        runs_rightly(ranks.compile(graph, placement="2"), graph)


@pytest.mark.parametrize(
    ("options", "problem"),
    [
        ("--tls-cert=c", "add --browser"),
        ("--browser --tls-key=k", "add --tls-cert"),
        ("--browser --engine=mpi", "only a star"),
        ("--browser --peers=127.0.0.1:1,127.0.0.1:2", "only a star"),
    ],
)
def test_options_that_cannot_serve_a_browser_are_wrong_usage(options, problem, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "200")
    with pytest.raises(SystemExit, match="2"):
        main(["mesh", "check", *options.split()])
    assert problem in capsys.readouterr().err


def test_the_code_is_the_same_in_blocks_and_in_ascii(monkeypatch):
    blocks = qr.qr_code(meshes.TOKEN).splitlines()
    monkeypatch.setattr("sys.stderr", io.TextIOWrapper(io.BytesIO(), "ascii"))
    plain = qr.qr_code(meshes.TOKEN).splitlines()
    halves = ["".join("##" if x in ink else "  " for x in line) for line in blocks for ink in ("█▀", "█▄")]
    assert halves[:-1] == plain and plain[2].startswith("####" + " " * 14 + "##")
