"""Posts an upload over HTTP or HTTPS. Redirects are not followed: they could take the token."""

import contextlib
import http.client
import ipaddress
import json
import os
import re
import ssl
import time
import urllib.parse
from typing import Any

from specpriv_jax.errors import SpecprivError

ROUTE = "/v1/predict"
TOKEN_VARIABLE = "SPECPRIV_TOKEN"
_BUSY = (429, 502, 503, 504)
_MAX_ANSWER_BYTES, _FIRST_PAUSE = 1_000_000, 0.2


def token() -> str | None:
    value = os.environ.get(TOKEN_VARIABLE, "").strip()
    if not re.fullmatch(r"[ -~]*", value):
        raise SpecprivError(f"{TOKEN_VARIABLE} must be printable ASCII.")
    return value or None


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def address(url: str) -> urllib.parse.SplitResult:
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
    return parts._replace(path=parts.path.rstrip("/").removesuffix(ROUTE) + ROUTE)


def post(url: str, body: bytes, timeout: float, retries: int) -> dict[str, Any]:
    """The JSON answer. Lost connections, time-outs and busy servers are tried again."""
    if not (0 < timeout <= 3600 and 0 <= retries <= 10):
        raise SpecprivError("timeout must be above 0 and at most 3600, and retries 0 to 10.")
    target = address(url)
    for attempt in range(retries + 1):
        time.sleep(_FIRST_PAUSE * (2**attempt - 1))
        try:
            status, content = _exchange(target, body, timeout)
        except ssl.SSLCertVerificationError as error:
            raise SpecprivError(
                f"The certificate of {url} is not trusted ({error.verify_message}). For a private "
                "authority, name its file in SSL_CERT_FILE."
            ) from error
        except TimeoutError:
            problem = f"did not answer within {timeout:g} seconds"
        except (OSError, http.client.HTTPException) as error:
            problem = f"cannot be reached: {error}"
        else:
            answer = _parse(content)
            if status == 200:
                return answer
            problem = _refusal(status, answer)
            if status not in _BUSY:
                break
    raise SpecprivError(f"{url} {problem}")


def _exchange(target: urllib.parse.SplitResult, body: bytes, timeout: float) -> tuple[int, bytes]:
    headers = {"Content-Type": "application/octet-stream"}
    if secret := token():
        headers["Authorization"] = f"Bearer {secret}"
    kind = http.client.HTTPSConnection if target.scheme == "https" else http.client.HTTPConnection
    with contextlib.closing(kind(target.netloc, timeout=timeout)) as connection:
        connection.request("POST", target.path, body, headers)
        response = connection.getresponse()
        return response.status, response.read(_MAX_ANSWER_BYTES)


def _parse(content: bytes) -> dict[str, Any]:
    try:
        answer = json.loads(content)
    except (ValueError, RecursionError):
        return {}
    return answer if isinstance(answer, dict) else {}


def _refusal(status: int, answer: dict[str, Any]) -> str:
    reason = str(answer.get("detail") or http.client.responses.get(status, ""))[:300]
    hint = f" Set {TOKEN_VARIABLE}." if status == 401 else ""
    return f"answered {status}: {''.join(filter(str.isprintable, reason))}{hint}"
