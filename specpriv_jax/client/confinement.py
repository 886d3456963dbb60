"""Runs a provider's graph in a process of its own, within limits of time and memory."""

import io
import json
import os
import subprocess
import sys
import threading
import time
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from specpriv_jax.client import worker
from specpriv_jax.client.sessions import runtime
from specpriv_jax.errors import SpecprivError

_MAX_REPLY_BYTES = 16 * worker.MAX_OUTPUTS
# It imports nothing of the caller's program, so that needs no `if __name__ == "__main__"`.
_PROGRAM = """import json, sys
sys.path[:], arguments = json.loads(sys.argv[1])
from specpriv_jax.client import worker
worker.main(*arguments)"""
_ENVIRONMENT = {
    # The allocator overwrites what is freed, so no buffer can carry one photo into the next.
    "MALLOC_PERTURB_": "255",
    "GLIBC_TUNABLES": "glibc.malloc.tcache_count=0",  # its cache would skip that
    "MallocScribble": "1",  # the same on macOS
    "MALLOC_ARENA_MAX": "1",  # each further arena would reserve 64 MiB of the limit
    "OPENBLAS_NUM_THREADS": "1",
}


class Limits(NamedTuple):
    """What a graph may take to load, and again for each photo. `memory` is in bytes."""

    seconds: float
    memory: int


POLICY_LIMITS = Limits(5, 2**29)


def encoder_limits(graph_bytes: int, side: int) -> Limits:
    """They grow with the network and with its pictures, as an honest encoder's needs do."""
    seconds = 10 + (graph_bytes + 60 * side**2) // 10**6
    # onnxruntime holds every step of unpacking the weights until it has loaded them all.
    memory = 2**29 + 32 * graph_bytes + 4096 * side**2
    return Limits(min(seconds, 600), min(memory, 2**34))


class GraphStoppedError(SpecprivError):
    """A graph ran out of time or crashed its process."""


class ConfinedGraph:
    """A graph of one input. Threads may share it, and take turns.

    Args:
      read: Gives the graph, and again whenever a new process needs it.
      name: What messages call it.
      limits: What it may take.
      threads: 0 uses every core.

    Attributes:
      inputs, outputs: A [name, shape without the batch] for each input, and for the first output.
    """

    def __init__(self, read: Callable[[], bytes], name: str, limits: Limits, threads: int) -> None:
        runtime()  # a missing onnxruntime is reported here, and not as a worker that failed
        self._start = lambda: _Worker(read(), name, limits, threads)
        # By process, since a forked child must not read its parent's answers.
        self._locks: dict[int, threading.Lock] = {}
        self._workers = {os.getpid(): (first := self._start())}
        self.inputs, self.outputs = first.shapes

    def __call__(self, x: np.ndarray) -> np.ndarray:
        """The first output, flattened, for one input without its batch axis."""
        owner = os.getpid()
        with self._locks.setdefault(owner, threading.Lock()):
            if owner not in self._workers or self._workers[owner].process.poll() is not None:
                self._workers[owner] = self._start()
            return worker.to_array(self._workers[owner].ask(worker.to_bytes(x)))


class _Worker:
    """The parent's end of one process, which has loaded the graph."""

    def __init__(self, graph: bytes, name: str, limits: Limits, threads: int) -> None:
        self._name, self._seconds = name, limits.seconds
        inherited = {k: v for k, v in os.environ.items() if not k.startswith(("SPECPRIV", "ORT_"))}
        self.process = subprocess.Popen(
            [
                sys.executable,
                "-P",
                "-c",
                _PROGRAM,
                json.dumps([_paths(), [name, *limits, threads]]),
            ],
            bufsize=0,  # or a forked child would flush its copy of a half-sent request
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env=inherited | _ENVIRONMENT,
            start_new_session=True,  # Ctrl-C is for the parent to handle
        )
        self._stop = weakref.finalize(self, _stop, self.process, os.getpid())
        assert self.process.stdin and isinstance(self.process.stdout, io.FileIO)
        self._requests, self._replies = self.process.stdin, io.BufferedReader(self.process.stdout)
        try:
            self._await_greeting()
            self.shapes = json.loads(self.ask(graph))
        except BaseException:
            self._stop()
            raise

    def ask(self, request: bytes) -> bytes:
        started = time.monotonic()
        try:
            worker.write_frame(self._requests, request)
            reply = worker.read_frame(self._replies, _MAX_REPLY_BYTES)
        except BaseException as error:
            self._stop()  # after Ctrl-C too, or the next photo would get this one's reply
            if not isinstance(error, EOFError | OSError):
                raise
            late = time.monotonic() - started >= self._seconds
            fault = f"ran over its limit of {self._seconds:g} seconds" if late else "crashed"
            raise GraphStoppedError(f"{self._name} {fault}, and was stopped.") from None
        if not reply.startswith(worker.DONE):
            raise SpecprivError(reply[1:].decode(errors="replace"))
        return reply[1:]

    def _await_greeting(self) -> None:
        last = b""
        for line in self._replies:
            if line.endswith(worker.GREETING):
                return
            last = line
        cause = last.decode(errors="replace").strip()
        raise GraphStoppedError(f"{sys.executable} did not start to run {self._name}: {cause}")


def _paths() -> list[str]:
    """Where the worker imports from. Not the working folder, which may have become a bundle's."""
    paths, own = [str(x) for x in sys.path if os.path.isabs(x)], str(Path(__file__).parents[2])
    return paths if own in paths else [own, *paths]


def _stop(process: "subprocess.Popen[bytes]", owner: int) -> None:
    if os.getpid() == owner:
        with process:
            process.kill()
