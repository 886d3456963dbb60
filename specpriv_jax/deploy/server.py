"""`specpriv serve`. It keeps no upload and logs no request."""

import asyncio
import hmac
import socket
import ssl
from pathlib import Path
from typing import Annotated

import numpy as np
import uvicorn
from fastapi import Depends, FastAPI, HTTPException, Request, Response
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer
from pydantic import BaseModel
from starlette.requests import ClientDisconnect

from specpriv_jax.client import transport
from specpriv_jax.client.manifest import POLICY_FILE
from specpriv_jax.common.console import say
from specpriv_jax.deploy.batching import Batcher
from specpriv_jax.deploy.listener import LOOP, Listener, capacity
from specpriv_jax.deploy.pipeline import Pipeline
from specpriv_jax.errors import SpecprivError

MAX_BODY_BYTES, BODY_SECONDS = 8192, 10  # the longest upload of any release has 4,105 bytes
_BINARY = {"application/octet-stream": {"schema": {"type": "string", "format": "binary"}}}
_REFUSALS = {
    400: "The upload is malformed, not finite, or from another policy.",
    401: "The bearer token is missing or wrong.",
    408: f"The upload did not arrive within {BODY_SECONDS} seconds.",
    413: f"The body is over {MAX_BODY_BYTES:,} bytes, so it is not an upload.",
    422: "The upload's values are so large that the scores are not finite.",
    502: "The endpoint that runs the task model failed.",
    503: "Too many requests are waiting.",
}
_HEADERS = {
    401: {"WWW-Authenticate": "Bearer"},
    408: {"Connection": "close"},
    503: {"Retry-After": "1"},
}


class Answer(BaseModel):
    """The task model's class, and a probability for each class."""

    label: str
    scores: list[float]


class Answers(BaseModel):
    """An answer for each of several tasks that share an upload."""

    answers: dict[str, Answer]


class Refusal(BaseModel):
    detail: str


def create_app(folder: str | Path, token: str | None = None, plain_http: bool = False) -> FastAPI:
    """The ASGI application for a server bundle. With a `token`, predictions need it."""
    pipeline = Pipeline(folder, plain_http)
    bundle, tasks = pipeline.bundle, pipeline.bundle.manifest.tasks
    policy = bundle.read(POLICY_FILE) if POLICY_FILE in bundle.manifest.files else None
    batcher, bearer = Batcher(pipeline), HTTPBearer(auto_error=False)
    # The interactive pages would load scripts from other hosts.
    app = FastAPI(title="specpriv", version="1", docs_url=None, redoc_url=None)

    async def authorise(
        given: Annotated[HTTPAuthorizationCredentials | None, Depends(bearer)],
    ) -> None:
        if not (given and hmac.compare_digest(given.credentials.encode(), str(token).encode())):
            raise _refusal(401)

    @app.get("/healthz")
    async def health() -> dict[str, str]:
        return {"status": "ok"}

    guards = [Depends(authorise)] if token else []

    @app.get(transport.POLICY_ROUTE, dependencies=guards)
    async def offer_policy() -> Response:
        """What a client that holds the encoder needs in order to upload to this server."""
        if policy is None:
            raise HTTPException(404, "This release's policy is part of its encoder.")
        return Response(policy, media_type="application/json")

    @app.post(
        transport.ROUTE,
        response_model=Answer if len(tasks) == 1 else Answers,
        dependencies=guards,
        responses={code: {"model": Refusal, "description": why} for code, why in _REFUSALS.items()},
        openapi_extra={"requestBody": {"required": True, "content": _BINARY}},
    )
    async def predict(request: Request) -> Answer | Answers:
        """Decodes one upload and gives the task model's answer, with a score for each class."""
        try:
            values = bundle.format.unpack(await _body(request))
        except SpecprivError as error:
            raise HTTPException(400, str(error)) from None
        try:
            scores = await batcher(values)
        except SpecprivError as error:  # it may name the provider's own address
            say(f"Error: {error}")
            raise _refusal(502) from None
        except asyncio.QueueFull:
            raise _refusal(503) from None
        if not np.isfinite(scores).all():
            raise _refusal(422)
        ends = np.cumsum([len(task.classes) for task in tasks])
        answers = {
            task.name: Answer(label=task.classes[own.argmax()], scores=own.tolist())
            for task, own in zip(tasks, np.split(scores, ends[:-1]), strict=True)
        }
        return answers[tasks[0].name] if len(tasks) == 1 else Answers(answers=answers)

    return app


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
    folder: Path,
    host: str,
    port: int,
    certificate: Path | None,
    key: Path | None,
    *,
    no_token: bool = False,
    plain_http: bool = False,
) -> None:
    """Serves a bundle until the process is stopped."""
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
        create_app(folder, token, plain_http),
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
    say(f"Serving on http{'s' if certificate else ''}://{name}:{listener.getsockname()[1]}")
    uvicorn.Server(config).run([listener])


async def _body(request: Request) -> bytes:
    body = b""
    if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise _refusal(413)
    try:
        async with asyncio.timeout(BODY_SECONDS):
            async for chunk in request.stream():
                body += chunk
                if len(body) > MAX_BODY_BYTES:
                    raise _refusal(413)
    except (TimeoutError, ClientDisconnect):
        raise _refusal(408) from None
    return body


def _refusal(status: int) -> HTTPException:
    return HTTPException(status, _REFUSALS[status], _HEADERS.get(status))
