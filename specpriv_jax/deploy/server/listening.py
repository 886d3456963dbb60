"""Puts the application on a port, if that is safe."""

import socket
import ssl
import sys
from collections.abc import Sequence
from pathlib import Path

import uvicorn

from specpriv_jax.client import transport
from specpriv_jax.client.terminal import write_line
from specpriv_jax.deploy.server.app import create_app
from specpriv_jax.deploy.server.listener import LOOP, Listener, capacity
from specpriv_jax.errors import SpecprivError


def require_guards(
    host: str, *, has_token: bool, has_tls: bool, no_token: bool, plain_http: bool
) -> None:
    """Refuses to listen off loopback without a token or TLS, unless the user waived each."""
    if transport.is_loopback(host):
        return
    faults = []
    if not (has_token or no_token):
        faults.append(
            f"Anyone who reaches it would be served: set {transport.TOKEN_VARIABLE}, or pass "
            "--no-token."
        )
    if not (has_tls or plain_http):
        faults.append(
            "Others could read the uploads and the token: pass --certificate, or --plain-http "
            "behind a proxy that ends TLS."
        )
    if faults:
        raise SpecprivError(f"The address '{host}' is not loopback. {' '.join(faults)}")


def serve(
    folders: Sequence[Path],
    *,
    web: Path | None,
    origins: Sequence[str],
    host: str,
    port: int,
    certificate: Path | None,
    key: Path | None,
    no_token: bool,
    plain_http: bool,
) -> None:
    """Serves the bundles until the process is stopped."""
    token = transport.token()
    if key and not certificate:
        raise SpecprivError("--key needs --certificate.")
    require_guards(
        host,
        has_token=bool(token),
        has_tls=bool(certificate),
        no_token=no_token,
        plain_http=plain_http,
    )
    config = uvicorn.Config(
        create_app(*folders, token=token, plain_http=plain_http, web=web, origins=origins),
        access_log=False,
        log_level="warning",
        loop=LOOP,
        server_header=False,
        ssl_certfile=certificate,
        ssl_keyfile=key,
    )
    try:
        config.load()
    except (ssl.SSLError, OSError) as error:
        raise SpecprivError(
            f"The certificate {certificate} or its key is unusable: {error}"
        ) from error
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        bound = socket.create_server((host, port), family=family, backlog=config.backlog)
    except (OSError, OverflowError) as error:
        raise SpecprivError(f"Cannot listen on {host}, port {port}: {error}") from error
    listener = Listener(bound, capacity())
    name = f"[{host}]" if ":" in host else host
    url = f"http{'s' if certificate else ''}://{name}:{listener.getsockname()[1]}"
    write_line(f"Serving on {url}", sys.stderr)
    uvicorn.Server(config).run([listener])
