import contextlib
import os
import platform
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from hand_made import endless, first_pixels, model, node
from onnx import TensorProto

from specpriv_jax import SpecprivError
from specpriv_jax.client import confinement, worker
from specpriv_jax.client.confinement import POLICY_LIMITS, ConfinedGraph, GraphStoppedError

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces it")


def confined(graph, **limits):
    content = graph if isinstance(graph, bytes) else graph.SerializeToString()
    return ConfinedGraph(lambda: content, "it", POLICY_LIMITS._replace(**limits), threads=1)


def codes(value):
    return np.full(48, value, np.float32)


def process_of(graph):
    return graph._workers[os.getpid()].process


@pytest.fixture(scope="module")
def echo():
    return confined(first_pixels(1))


def test_an_endless_graph_is_stopped_and_the_next_photo_goes_on():
    graph = confined(endless(), seconds=1)
    with pytest.raises(GraphStoppedError, match="limit of 1 seconds"):
        graph(codes(1))
    assert graph(codes(0)) == [0]


@on_linux
@pytest.mark.parametrize("source", ["total", "constant"])  # the second is folded while it loads
def test_a_greedy_graph_is_refused(source):
    nodes = [
        node("ReduceSum", ["codes"], ["total"], keepdims=0),
        node("Expand", [source, "shape"], ["huge"]),
        node("ArgMax", ["huge"], ["values"], axis=1),
    ]
    with pytest.raises(SpecprivError, match="512 MiB"):
        confined(model(nodes, shape=[1, 2**28], constant=np.float32(1)))(codes(1))


@pytest.mark.parametrize(
    "last",
    [
        node("ReduceSum", ["codes"], ["values"], keepdims=0),
        node("Cast", ["codes"], ["values"], to=TensorProto.STRING),
        node("SequenceConstruct", ["codes"], ["values"]),
        node("Tile", ["codes", "many"], ["values"]),
    ],
    ids=lambda last: last.op_type,
)
def test_an_output_that_is_no_row_of_numbers_is_a_message(last):
    with pytest.raises(SpecprivError, match="row of at most"):
        confined(model([last], many=[1, 30_000]))(codes(1))


def test_a_crash_is_a_message(echo, monkeypatch):
    monkeypatch.setattr(worker, "write_frame", lambda *_: process_of(echo).kill())
    with pytest.raises(GraphStoppedError, match="crashed"):
        echo(codes(1))


def test_an_interrupted_photo_s_values_do_not_go_to_the_next(echo, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    echo(codes(0))
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(worker, "read_frame", interrupt)
        echo(codes(1))
    assert echo(codes(2)) == [2]


def test_threads_get_their_own_values(echo):
    with ThreadPoolExecutor(4) as pool:
        assert [x[0] for x in pool.map(echo, map(codes, range(200)))] == list(range(200))


@on_linux
def test_the_worker_can_open_no_file_and_holds_no_token(monkeypatch):
    import resource

    monkeypatch.setenv("SPECPRIV_TOKEN", "made-up")
    graph = confined(first_pixels(1))
    pid = process_of(graph).pid
    assert resource.prlimit(pid, resource.RLIMIT_NOFILE) == (0, 0)
    assert b"made-up" not in Path(f"/proc/{pid}/environ").read_bytes()


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="it asks glibc's allocator")
def test_freed_memory_holds_nothing_of_an_earlier_photo():
    program = """
from ctypes import *
libc = CDLL(None)
libc.malloc.restype = c_void_p
for size in (100, 1000, 50_000):
    memset(place := libc.malloc(size), 7, size)
    libc.free(c_void_p(place))
    print(bytes([7] * 16) in string_at(libc.malloc(size), size))
"""
    for environment, found in [({}, b"True"), (confinement._ENVIRONMENT, b"False")]:
        printed = subprocess.check_output([sys.executable, "-c", program], env=environment)
        assert printed.split() == [found] * 3


def test_a_graph_cannot_keep_a_photo_in_its_weights():
    nodes = [
        node("Identity", ["store"], ["same"]),
        node("ScatterND", ["same", "row", "codes"], ["values"], reduction="add"),
    ]
    graph = confined(model(nodes, store=codes(0)[None], row=[[0]]))
    assert [graph(codes(x))[0] for x in (1, 7, 1)] == [1, 7, 1]


def test_onnx_that_looks_like_onnxruntime_s_own_format_is_read_as_onnx():
    content = b"\x42\x06\x0a\x04ORTM"  # an opset whose name lies where that format has its mark
    session = worker._session(content + first_pixels(1), threads=1)
    assert session.run(None, {"codes": codes(3)[None]})[0] == [[3]]


def test_a_worker_is_not_imported_from_the_working_folder(tmp_path, monkeypatch):
    (tmp_path / "json.py").write_text("raise SystemExit('a bundle ran')")
    (tmp_path / "queue.py").write_text("raise SystemExit('a bundle ran')")
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend("")
    assert confined(first_pixels(1))(codes(5)) == [5]


@on_linux
def test_a_forked_child_has_its_own_worker_and_a_busy_one_ends_with_its_parent(tmp_path):
    (tmp_path / "graph").write_bytes(endless())
    (tmp_path / "script.py").write_text("""
import os, sys, numpy as np
from specpriv_jax.client import confinement, worker
content = open(sys.argv[1], "rb").read()
graph = confinement.ConfinedGraph(lambda: content, "it", confinement.Limits(60, 2**29), 1)
if not os.fork():
    sys.exit(int(graph(np.zeros(48, "f"))[0]) + len(graph._workers))
assert os.waitstatus_to_exitcode(os.wait()[1]) == 2
own = graph._workers[os.getpid()]
assert graph(np.zeros(48, "f")) == [0] and own.process.poll() is None
worker.write_frame(own.process.stdin, worker.to_bytes(np.ones(48, "f")))
print(own.process.pid, flush=True)
sys.stdin.read()
""")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(
        [sys.executable, tmp_path / "script.py", tmp_path / "graph"], **pipes
    ) as parent:
        status = Path(f"/proc/{int(parent.stdout.readline())}/stat")
        parent.kill()
    with contextlib.suppress(FileNotFoundError, ProcessLookupError):
        for _ in range(200):
            if status.read_text().rpartition(")")[2].split()[0] == "Z":
                return
            time.sleep(0.05)
        pytest.fail("the worker outlived its parent")
