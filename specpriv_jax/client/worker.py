"""The process in which one untrusted graph is vetted, loaded and run. `confinement` starts it.

After GREETING, both sides send frames. The first request is the graph, and each later one an
array. A reply is DONE followed by the result, or FAILED followed by the reason.
"""

import contextlib
import faulthandler
import io
import json
import os
import queue
import sys
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import IO, NoReturn

import numpy as np

from specpriv_jax.client.sessions import Session, runtime
from specpriv_jax.client.vetting import vet
from specpriv_jax.errors import SpecprivError

GREETING, DONE, FAILED = b"specpriv worker\n", b"+", b"-"
MAX_OUTPUTS = 1_000_000  # numbers for one photo
_THREAD_BYTES = 2**24  # address space for a thread's stack
# A model that passes one float through Identity.
_WARM_UP = (
    b'\x08\x08B\x02\x10\x12:+\n\x10\n\x01x\x12\x01y"\x08Identity\x12\x01g'
    b"Z\x09\n\x01x\x12\x04\n\x02\x08\x01b\x09\n\x01y\x12\x04\n\x02\x08\x01"
)


def write_frame(stream: IO[bytes], content: bytes) -> None:
    """Works on an unbuffered stream too, which may take a part at a time."""
    for part in (len(content).to_bytes(8), content):
        rest = memoryview(part)
        while rest:
            rest = rest[stream.write(rest) :]


def read_frame(stream: IO[bytes], most: int = sys.maxsize) -> bytes:
    """Raises EOFError unless the buffered `stream` gives a whole frame of at most `most` bytes."""
    header = stream.read(8)
    length = int.from_bytes(header)
    if len(header) < 8 or length > most or len(content := stream.read(length)) < length:
        raise EOFError
    return content


def to_bytes(array: np.ndarray) -> bytes:
    """The array in the .npy format."""
    buffer = io.BytesIO()
    np.save(buffer, array, allow_pickle=False)
    return buffer.getvalue()


def to_array(content: bytes) -> np.ndarray:
    """Undoes `to_bytes`."""
    return np.load(io.BytesIO(content), allow_pickle=False)


def main(name: str, seconds: float, memory: int, threads: int) -> NoReturn:
    """Answers requests until its parent's end of the pipe closes."""
    replies, nowhere = os.fdopen(os.dup(1), "wb", buffering=0), os.open(os.devnull, os.O_WRONLY)
    # Whatever the libraries load on first use, they load while files can still be opened.
    _session(_WARM_UP, threads).run(None, {"x": to_array(to_bytes(np.zeros(1, np.float32)))})
    requests: queue.SimpleQueue[bytes] = queue.SimpleQueue()
    threading.Thread(target=_listen, args=(requests,), daemon=True).start()
    os.dup2(nowhere, 1)
    os.dup2(nowhere, 2)
    if sys.platform == "linux":
        _restrict(memory + _THREAD_BYTES * (threads or os.cpu_count() or 1))
    replies.write(GREETING)
    graph = requests.get()
    with _answering(replies, seconds, memory, f"{name} cannot be loaded"):
        session = _session(vet(graph, name), threads)
        ends = (session.get_inputs(), session.get_outputs()[:1])
        shapes = [[(x.name, x.shape[1:]) for x in end] for end in ends]
        write_frame(replies, DONE + json.dumps(shapes).encode())
    del graph
    while True:
        request = requests.get()
        with _answering(replies, seconds, memory, f"{name} fails"):
            write_frame(replies, DONE + to_bytes(_row(session, to_array(request))))


def _listen(requests: "queue.SimpleQueue[bytes]") -> None:
    """Ends the process with its parent, even while a graph runs."""
    try:
        while True:
            requests.put(read_frame(sys.stdin.buffer))
    finally:
        os._exit(0)


def _restrict(memory: int) -> None:
    """From here on: `memory` more bytes, no new file or socket, and no core dump of a photo."""
    import resource

    used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    limits = {resource.RLIMIT_AS: used + memory, resource.RLIMIT_NOFILE: 0, resource.RLIMIT_CORE: 0}
    for kind, most in limits.items():
        given = resource.getrlimit(kind)[0]
        limit = most if given == resource.RLIM_INFINITY else min(most, given)
        resource.setrlimit(kind, (limit, limit))


@contextlib.contextmanager
def _answering(replies: IO[bytes], seconds: float, memory: int, failure: str) -> Iterator[None]:
    # This timer ends the process on every platform, and needs no lock that onnxruntime may hold.
    faulthandler.dump_traceback_later(seconds, exit=True)
    try:
        yield
    except Exception as error:  # onnxruntime's errors share no other base
        reason = "".join(filter(str.isprintable, " ".join(str(error)[:500].split())))
        if isinstance(error, MemoryError) or "bad_alloc" in reason:
            reason = f"it needs more than its limit of {memory // 2**20:,} MiB of memory."
        message = str(error) if isinstance(error, SpecprivError) else f"{failure}: {reason}"
        write_frame(replies, FAILED + message.encode(errors="backslashreplace"))
    finally:
        faulthandler.cancel_dump_traceback_later()


def _session(graph: bytes, threads: int) -> Session:
    onnxruntime = runtime()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 4
    # Pooled buffers would still hold the last photo when the next one gets them.
    options.enable_cpu_mem_arena = options.enable_mem_pattern = False
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    options.add_session_config_entry("session.load_model_format", "ONNX")  # not guessed from bytes
    return onnxruntime.InferenceSession(graph, options, ["CPUExecutionProvider"], enable_fallback=0)


def _row(session: Session, x: np.ndarray) -> np.ndarray:
    """The first output for one input, whatever batch the graph is fixed to."""
    (expected,) = session.get_inputs()
    batch = expected.shape[0] if isinstance(expected.shape[0], int) else 1
    feed = {expected.name: np.repeat(x[None], batch, axis=0)}
    (found,) = session.run([session.get_outputs()[0].name], feed)
    is_numbers = isinstance(found, np.ndarray) and found.dtype.kind in "biuf"
    if not is_numbers or found.shape[:1] != (batch,) or found[0].size > MAX_OUTPUTS:
        raise ValueError(f"it does not give a row of at most {MAX_OUTPUTS:,} numbers for a photo.")
    return found[0].reshape(-1)
