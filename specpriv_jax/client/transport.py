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


class Transport:
    """Keeps its connections open between uploads. Threads may share it."""

    def __init__(self) -> None:
        # By process, since a forked child must not read its parent's answers, and by server.
        self._idle: dict[tuple[int, str, str], list[http.client.HTTPConnection]]
        self._idle = collections.defaultdict(list)

    def post(self, url: str, body: bytes, timeout: float, retries: int) -> dict[str, Any]:
        """The JSON answer to an upload."""
        return _parse(self._call(url, ROUTE, body, timeout, retries))

    def policy(self, url: str, timeout: float, retries: int) -> bytes:
        """The policy file that the server offers."""
        return self._call(url, POLICY_ROUTE, None, timeout, retries)

    def _call(
        self, url: str, route: str, body: bytes | None, timeout: float, retries: int
    ) -> bytes:
        """Lost connections, time-outs and busy servers are tried again."""
        if not (0 < timeout <= 3600 and 0 <= retries <= 10):
            raise SpecprivError("timeout must be above 0 and at most 3600, and retries 0 to 10.")
        target, asked_pause = address(url, route), 0.0
        for attempt in range(retries + 1):
            time.sleep(max(asked_pause, _FIRST_PAUSE * (2**attempt - 1)))
            try:
                reply = self._exchange(target, body, timeout)
            except ssl.SSLCertVerificationError as error:
                raise SpecprivError(
                    f"The certificate of {url} is not trusted ({error.verify_message}). For a "
                    "private authority, name its file in SSL_CERT_FILE."
                ) from error
            except TimeoutError:
                problem = f"did not answer within {timeout:g} seconds"
            except (OSError, http.client.HTTPException) as error:
                problem = f"cannot be reached: {error}"
            else:
                if reply.status == 200:
                    return reply.content
                problem, asked_pause = _refusal(reply), reply.retry_after
                if reply.status not in _BUSY or asked_pause > MAX_PAUSE:
                    break
        raise SpecprivError(f"{url} {problem}")

    def close(self) -> None:
        """Closes the connections. The next upload opens a new one."""
        while self._idle:
            for connection in self._idle.popitem()[1]:
                connection.close()

    def _exchange(
        self, target: urllib.parse.SplitResult, body: bytes | None, timeout: float
    ) -> _Reply:
        idle = self._idle[os.getpid(), target.scheme, target.netloc]
        try:
            connection = idle.pop()
        except IndexError:
            secure = target.scheme == "https"
            kind = http.client.HTTPSConnection if secure else http.client.HTTPConnection
            connection = kind(target.netloc)
        was_open = connection.sock is not None
        try:
            return _request(connection, target.path, body, timeout)
        except (ConnectionError, ssl.SSLEOFError, ssl.SSLZeroReturnError):
            if not was_open:
                raise
            # Servers close a connection that has been idle, which is no failure.
            return _request(connection, target.path, body, timeout)
        finally:
            if connection.sock:
                idle.append(connection)


def _request(
    connection: http.client.HTTPConnection, path: str, body: bytes | None, timeout: float
) -> _Reply:
    """Leaves the connection ready for another request, or else closed, so that it reopens."""
    headers = {"Content-Type": "application/octet-stream"}
    if secret := token():
        headers["Authorization"] = f"Bearer {secret}"
    connection.timeout, is_reusable = timeout, False
    try:
        if connection.sock:
            connection.sock.settimeout(timeout)
        connection.request("GET" if body is None else "POST", path, body, headers)
        with connection.getresponse() as response:
            content = response.read(MAX_POLICY_BYTES if body is None else _MAX_ANSWER_BYTES)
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


def _refusal(reply: _Reply) -> str:
    detail = _parse(reply.content).get("detail")
    reason = str(detail or http.client.responses.get(reply.status, ""))[:300]
    hint = f" Set {TOKEN_VARIABLE}." if reply.status == 401 else ""
    if reply.retry_after:
        hint += f" It asks for a pause of {reply.retry_after:.0f} seconds."
    return f"answered {reply.status}: {''.join(filter(str.isprintable, reason))}{hint}"
