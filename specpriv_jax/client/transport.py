"""Posts an upload over HTTP or HTTPS. Redirects are not followed: they could take the token."""

import collections
import datetime
import email.utils
import http.client
import ipaddress
import json
import os
import re
import ssl
import time
import urllib.parse
from typing import Any, NamedTuple

from specpriv_jax.client.manifest import MAX_POLICY_BYTES
from specpriv_jax.errors import SpecprivError

ROUTE, POLICY_ROUTE = "/v1/predict", "/v1/policy"
TOKEN_VARIABLE = "SPECPRIV_TOKEN"
_BUSY = (429, 502, 503, 504)
_MAX_ANSWER_BYTES = 1_000_000
_FIRST_PAUSE, MAX_PAUSE = 0.2, 300  # seconds


class _Request(NamedTuple):
    path: str
    body: bytes | None  # None fetches the policy
    headers: dict[str, str]
    timeout: float


class _Reply(NamedTuple):
    status: int
    content: bytes
    retry_after: float  # seconds


def token() -> str | None:
    """The bearer token in the environment, if any."""
    value = os.environ.get(TOKEN_VARIABLE, "").strip()
    if not re.fullmatch(r"[ -~]*", value):
        raise SpecprivError(f"{TOKEN_VARIABLE} must be printable ASCII.")
    return value or None


def is_loopback(host: str) -> bool:
    """Whether traffic to `host` stays on this machine."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def require_tls(url: str, plain_http: bool, option: str) -> None:
    """Refuses plain HTTP that leaves this machine, unless the user allowed it with `option`."""
    parts = urllib.parse.urlsplit(url)
    if parts.scheme != "https" and not plain_http and not is_loopback(parts.hostname or ""):
        raise SpecprivError(
            f"{url} is plain HTTP and not on loopback, so others could read and change what is "
            f"sent. Use HTTPS, or allow this with {option}."
        )


def address(url: str, route: str = ROUTE) -> urllib.parse.SplitResult:
    """The route under `url`, which may already end in it."""
    try:
        parts = urllib.parse.urlsplit(url)
        valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        valid = False
    if not valid or not re.fullmatch(r"[!-~]+", url) or parts.query:
        raise SpecprivError(f"The URL must look like https://host[:port][/path], not {url!r}.")
    if parts.username is not None:
        raise SpecprivError(f"Put credentials in {TOKEN_VARIABLE}, not in the URL.")
    base = parts.path.rstrip("/").removesuffix(ROUTE).removesuffix(route)
    return parts._replace(path=base + route)


def origin(url: str) -> tuple[str, str, int]:
    """The scheme, host and port, which together tell one server from another."""
    parts = address(url)
    return parts.scheme, str(parts.hostname), parts.port or (443 if parts.scheme == "https" else 80)


class Transport:
    """Keeps its connections open between uploads. Threads may share it.

    Args:
      server: The URL that the token belongs to. Without one, it goes with uploads alone.
      plain_http: Allows HTTP without TLS off loopback.
    """

    def __init__(self, server: str | None = None, plain_http: bool = False) -> None:
        self._server, self._plain_http = None if server is None else origin(server), plain_http
        # By process, since a forked child must not read its parent's answers, and by server.
        self._idle: dict[tuple[int, str, str, int], list[http.client.HTTPConnection]]
        self._idle = collections.defaultdict(list)

    def post(self, url: str, body: bytes, timeout: float, retries: int) -> dict[str, Any]:
        """The JSON answer to an upload."""
        return _parse(self._call(url, ROUTE, body, timeout, retries))

    def policy(self, url: str, timeout: float, retries: int) -> bytes:
        """The policy file that the server offers, cut off once it is over the limit."""
        return self._call(url, POLICY_ROUTE, None, timeout, retries)

    def check(self, url: str) -> None:
        """Refuses a URL that is malformed, or that others could listen in on."""
        address(url)
        require_tls(url, self._plain_http, "--plain-http (in Python, plain_http=True)")

    def bears_token(self, url: str, route: str) -> bool:
        """Whether a request for this route of `url` carries the token."""
        return origin(url) == self._server if self._server else route == ROUTE

    def _call(
        self, url: str, route: str, body: bytes | None, timeout: float, retries: int
    ) -> bytes:
        """Lost connections, time-outs and busy servers are tried again."""
        if not (0 < timeout <= 3600 and 0 <= retries <= 10):
            raise SpecprivError("timeout must be above 0 and at most 3600, and retries 0 to 10.")
        self.check(url)
        headers, asked_pause = {"Content-Type": "application/octet-stream"}, 0.0
        is_own = self.bears_token(url, route)
        if is_own and (secret := token()):
            headers["Authorization"] = f"Bearer {secret}"
        request = _Request(address(url, route).path, body, headers, timeout)
        for attempt in range(retries + 1):
            time.sleep(max(asked_pause, _FIRST_PAUSE * (2**attempt - 1)))
            try:
                reply = self._exchange(origin(url), request)
            except ssl.SSLCertVerificationError as error:
                raise SpecprivError(
                    f"The certificate of {url} is not trusted ({error.verify_message}). For a "
                    "private authority, name its file in SSL_CERT_FILE."
                ) from error
            except TimeoutError:
                problem = f"did not answer within {timeout:g} seconds"
            except (OSError, http.client.HTTPException) as error:
                problem = f"cannot be reached: {ascii(str(error))[1:-1]:.300}"
            else:
                if reply.status == 200:
                    return reply.content
                problem, asked_pause = _refusal(reply, is_own), reply.retry_after
                if reply.status not in _BUSY or asked_pause > MAX_PAUSE:
                    break
        raise SpecprivError(f"{url} {problem}")

    def close(self) -> None:
        """Closes the connections. The next upload opens a new one."""
        while self._idle:
            for connection in self._idle.popitem()[1]:
                connection.close()

    def _exchange(self, server: tuple[str, str, int], request: _Request) -> _Reply:
        scheme, host, port = server
        idle = self._idle[os.getpid(), scheme, host, port]
        try:
            connection = idle.pop()
        except IndexError:
            kind = http.client.HTTPSConnection if scheme == "https" else http.client.HTTPConnection
            connection = kind(host, port)
        was_open = connection.sock is not None
        try:
            return _request(connection, request)
        except (ConnectionError, ssl.SSLEOFError, ssl.SSLZeroReturnError):
            if not was_open:
                raise
            # Servers close a connection that has been idle, which is no failure.
            return _request(connection, request)
        finally:
            if connection.sock:
                idle.append(connection)


def _request(connection: http.client.HTTPConnection, request: _Request) -> _Reply:
    """Leaves the connection ready for another request, or else closed, so that it reopens."""
    path, body, headers, timeout = request
    most = MAX_POLICY_BYTES + 1 if body is None else _MAX_ANSWER_BYTES
    connection.timeout, is_reusable = timeout, False
    try:
        if connection.sock:
            connection.sock.settimeout(timeout)
        connection.request("GET" if body is None else "POST", path, body, headers)
        with connection.getresponse() as response:
            content = response.read(most)
            if response.length and len(content) < most:
                raise http.client.IncompleteRead(content, response.length)
            is_reusable = response.isclosed()  # it was read to its end
    finally:
        if not is_reusable:
            connection.close()
    return _Reply(response.status, content, _seconds(response.getheader("Retry-After", "")))


def _seconds(retry_after: str) -> float:
    """How long a Retry-After header asks to wait: it holds seconds or a date. Else 0."""
    if re.fullmatch(r"[0-9]+(\.[0-9]+)?", retry_after.strip()):
        return float(retry_after)
    try:
        moment = email.utils.parsedate_to_datetime(retry_after)
    except (OverflowError, ValueError):
        return 0
    return max(0, moment.replace(tzinfo=moment.tzinfo or datetime.UTC).timestamp() - time.time())


def _parse(content: bytes) -> dict[str, Any]:
    try:
        answer = json.loads(content)
    except (ValueError, RecursionError):
        return {}
    return answer if isinstance(answer, dict) else {}


def _refusal(reply: _Reply, is_own: bool) -> str:
    detail = _parse(reply.content).get("detail")
    reason = str(detail or http.client.responses.get(reply.status, ""))[:300]
    hint = ""
    if reply.status == 401:
        withheld = f" {TOKEN_VARIABLE} goes only to the server of --url (in Python, server=)."
        hint = f" Set {TOKEN_VARIABLE}." if is_own else withheld
    if reply.retry_after:
        hint += f" It asks for a pause of {reply.retry_after:.0f} seconds."
    return f"answered {reply.status}: {''.join(filter(str.isprintable, reason))}{hint}"
