"""A listening socket that always has room for one more connection."""

import contextlib
import socket
import sys
from typing import Any

MAX_CONNECTIONS = 8192
LOOP = "asyncio:SelectorEventLoop"  # for uvicorn, whose own choice on Windows never calls `accept`
_WINDOWS_SOCKETS = 512  # the most that this loop can watch there
_MAX_CLOSING, _OTHER_FILES = 32, 64  # open files that are kept free of live connections


def capacity() -> int:
    """How many connections fit within the process's limit of open files."""
    if sys.platform == "win32":
        limit = _WINDOWS_SOCKETS
    else:
        import resource

        limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        if limit == resource.RLIM_INFINITY:
            return MAX_CONNECTIONS
    return min(MAX_CONNECTIONS, max(limit - _MAX_CLOSING - _OTHER_FILES, limit // 4))


class Listener(socket.socket):
    """When full, it drops the connection that has gone longest without being sent anything.

    Idle and slow connections, unfinished TLS handshakes among them, so never lock others out.
    It needs the event loop `LOOP`.
    """

    def __init__(self, bound: socket.socket, most: int) -> None:
        super().__init__(fileno=bound.detach())
        self._most = most
        self._live: dict[socket.socket, None] = {}  # in the order of their last answers
        self._closing: set[socket.socket] = set()

    def accept(self) -> tuple[socket.socket, Any]:
        if len(self._closing) >= _MAX_CLOSING:
            raise BlockingIOError  # the event loop closes them, and then asks again
        accepted, address = super().accept()
        if len(self._live) >= self._most:
            self._drop(next(iter(self._live)))
        connection = _Connection(accepted, self)
        self._live[connection] = None
        return connection, address

    def answered(self, connection: socket.socket) -> None:
        """Makes the connection the last to be dropped."""
        if connection in self._live:
            self._live[connection] = self._live.pop(connection)

    def forget(self, connection: socket.socket) -> None:
        """Frees the place of a connection that has closed."""
        self._live.pop(connection, None)
        self._closing.discard(connection)

    def _drop(self, connection: socket.socket) -> None:
        del self._live[connection]
        self._closing.add(connection)
        with contextlib.suppress(OSError):  # its peer may have gone already
            connection.shutdown(socket.SHUT_RDWR)


class _Connection(socket.socket):
    def __init__(self, accepted: socket.socket, listener: Listener) -> None:
        # Without this, each answer waits 40 ms for an acknowledgement.
        with contextlib.suppress(OSError):
            accepted.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        super().__init__(fileno=accepted.detach())
        self._listener = listener

    def send(self, data: Any, flags: int = 0) -> int:
        self._listener.answered(self)
        return super().send(data, flags)

    def close(self) -> None:
        self._listener.forget(self)
        super().close()
