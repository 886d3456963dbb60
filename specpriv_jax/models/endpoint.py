"""A model behind the Open Inference Protocol's REST API (version 2). It needs no JAX."""

import dataclasses
import functools
import http.client
import json
import os
import re
from collections.abc import Mapping
from typing import Any

import numpy as np
import urllib3

from specpriv_jax.client import transport
from specpriv_jax.errors import SpecprivError, unknown
from specpriv_jax.models.onnx_io.runtime import as_type

TOKEN_VARIABLE = "SPECPRIV_MODEL_TOKEN"
_REAL = {"FP16": np.float16, "FP32": np.float32, "FP64": np.float64}
_TYPES = _REAL | {"UINT8": np.uint8, "INT8": np.int8, "INT32": np.int32, "INT64": np.int64}
_PASSING = (429, 500, 502, 503, 504)  # statuses that are worth another try
_MAX_ANSWER_BYTES = 100_000_000
_BACKOFF = 0.25  # seconds, doubled at each try
_HINTS = {
    401: f" Check the token in {TOKEN_VARIABLE}.",
    403: f" Check the token in {TOKEN_VARIABLE}.",
    404: " The address of a model looks like https://host/v2/models/NAME.",
    413: " Lower task_model.request_size.",
}


class Unavailable(SpecprivError):
    """The model did not get to answer."""


def model_url(url: str) -> str:
    """A model's address, checked, and without the `/infer` that it may end in."""
    if re.match(r"[^/]*//[^/]*@|[^?]*\?", url):
        raise SpecprivError(
            f"Put credentials in {TOKEN_VARIABLE}: the URL takes none, nor a query."
        )
    return transport.address(url, "/infer")._replace(fragment="").geturl().removesuffix("/infer")


@dataclasses.dataclass(frozen=True)
class Endpoint:
    """A function from a batch of inputs to outputs, which threads may share.

    Attributes:
      url: The model's address, such as https://host/v2/models/NAME.
      input_shape: With -1 for a free axis.
      output_name: Which output to use; by default the first of real numbers in the first answer.
      request_size: How many inputs go in one request, unless the model's batch is fixed.
    """

    url: str
    input_name: str = "input"
    input_type: str = "FP32"
    input_shape: tuple[int, ...] = (-1, -1, -1, -1)
    output_name: str | None = None
    request_size: int = 4
    timeout: float = 60.0
    retries: int = 4
    plain_http: bool = False

    @classmethod
    def from_description(cls, description: Mapping[str, Any]) -> "Endpoint":
        """The inverse of `describe`. It contacts nothing."""
        try:
            url, shape = model_url(description["url"]), tuple(description["input_shape"])
            return cls(**{**description, "url": url, "input_shape": shape})
        except (KeyError, TypeError) as error:
            raise SpecprivError(f"The description of an endpoint is damaged: {error}") from error

    def describe(self) -> dict[str, Any]:
        """Its fields in JSON's types. The token is not among them."""
        return dataclasses.asdict(self) | {"input_shape": list(self.input_shape), **self._chosen}

    def with_metadata(self) -> "Endpoint":
        """The same, with the input that the server declares for the model, if it declares one."""
        metadata = self._exchange(self.url, None)
        try:
            if not metadata.get("inputs"):
                return self
            (given,) = metadata["inputs"]
            name, kind = str(given["name"]), str(given["datatype"])
            shape = tuple(map(int, given["shape"]))
            if kind not in _TYPES or len(shape) != 4:
                raise ValueError
        except (KeyError, TypeError, ValueError) as error:
            raise SpecprivError(
                f"{self.url} must take one batch of images as numbers with four axes, but its "
                f"inputs are {_printable(json.dumps(metadata['inputs']))}."
            ) from error
        return dataclasses.replace(self, input_name=name, input_type=kind, input_shape=shape)

    @property
    def batch(self) -> int:
        """How many inputs go in one request."""
        return self.input_shape[0] if self.input_shape[0] > 0 else self.request_size

    def __call__(self, inputs: np.ndarray) -> np.ndarray:
        """The outputs, as float32 (n, outputs), for n inputs."""
        parts = []
        for start in range(0, len(inputs), self.batch):
            x = inputs[start : start + self.batch]
            if self.input_shape[0] > 0:
                x = np.resize(x, (self.batch, *x.shape[1:]))
            answer = self._exchange(f"{self.url}/infer", self._request(x))
            parts.append(self._outputs(answer, len(x)))
        if len({part.shape[1] for part in parts}) > 1:
            raise SpecprivError(f"{self.url} gives outputs whose shape changes between requests.")
        return np.concatenate(parts)[: len(inputs)]

    def _request(self, x: np.ndarray) -> bytes:
        # A photo holds few different values, so each is turned into text only once.
        values, places = np.unique(as_type(x, _TYPES[self.input_type]), return_inverse=True)
        data = ",".join(values.astype(str).astype(object)[places.ravel()].tolist())
        tensor = {"name": self.input_name, "datatype": self.input_type, "shape": x.shape}
        fields = json.dumps(tensor).removesuffix("}")
        return f'{{"inputs": [{fields}, "data": [{data}]}}]}}'.encode()

    def _outputs(self, answer: Mapping[str, Any], count: int) -> np.ndarray:
        """The chosen output of an answer for `count` inputs, as (count, outputs)."""
        try:
            real = {out["name"]: out for out in answer["outputs"] if out["datatype"] in _REAL}
            name = self._chosen.setdefault("output_name", self.output_name or next(iter(real)))
            if real and name not in real:
                raise unknown(f"output of {self.url}", str(name), map(str, real))
            chosen = real[name]
            scores = np.array(chosen["data"], np.float32).reshape(chosen["shape"])
        except (KeyError, OverflowError, StopIteration, TypeError, ValueError) as error:
            raise SpecprivError(
                f"{self.url} gave no output of real numbers whose data fit its shape, as the Open "
                f"Inference Protocol has them: {_printable(json.dumps(answer))}"
            ) from error
        if scores.shape[:1] != (count,) or not scores.size:
            raise SpecprivError(
                f"{self.url} must give a row for each image; for {count} it gave shape "
                f"{scores.shape}."
            )
        if not np.isfinite(scores).all():
            raise SpecprivError(f"{self.url} gave outputs that are not all finite.")
        return scores.reshape(count, -1)

    @functools.cached_property
    def _chosen(self) -> dict[str, str]:
        """The output that was used first. The protocol lets each answer list them in any order."""
        return {}

    @functools.cached_property
    def _pool(self) -> urllib3.PoolManager:
        retries = urllib3.Retry(
            self.retries,
            other=0,  # such as an untrusted certificate
            allowed_methods=None,  # asking twice changes nothing
            status_forcelist=_PASSING,
            backoff_factor=_BACKOFF,
            raise_on_status=False,
            retry_after_max=transport.MAX_PAUSE,
        )
        return urllib3.PoolManager(retries=retries, timeout=self.timeout, maxsize=8)

    def _exchange(self, url: str, body: bytes | None) -> dict[str, Any]:
        """The JSON answer. A redirect is never followed: it could take the photos and the token."""
        transport.require_tls(url, self.plain_http, "task_model.plain_http=true")
        try:
            response, content = self._fetch(url, body)
        except urllib3.exceptions.HTTPError as error:
            raise Unavailable(f"{url} {self._failure(error)}") from error
        try:
            answer = json.loads(content)
        except (RecursionError, ValueError):
            answer = None
        if response.status != 200:
            said = isinstance(answer, dict) and (answer.get("error") or answer.get("detail"))
            reason = _printable(str(said or http.client.responses.get(response.status, "")))
            hint = _HINTS.get(response.status, "")
            kind = SpecprivError if response.status in (400, 422) else Unavailable
            raise kind(f"{url} answered {response.status}: {reason.rstrip('.')}.{hint}")
        if not isinstance(answer, dict):
            raise SpecprivError(f"{url} did not answer in the Open Inference Protocol's JSON.")
        return answer

    def _fetch(self, url: str, body: bytes | None) -> tuple[urllib3.BaseHTTPResponse, bytes]:
        """urllib3 tries again only until an answer begins, and this one is read up to a limit."""
        method, tries = "GET" if body is None else "POST", self.retries
        while True:
            with self._pool.request(
                method, url, body, headers=_headers(), redirect=False, preload_content=False
            ) as response:
                try:
                    content = response.read(_MAX_ANSWER_BYTES)
                    response.read(1)  # raises if the body was cut short
                    return response, content
                except (urllib3.exceptions.ProtocolError, urllib3.exceptions.ReadTimeoutError):
                    if (tries := tries - 1) < 0:
                        raise

    def _failure(self, error: Exception) -> str:
        cause = getattr(error, "reason", error)
        if isinstance(cause, urllib3.exceptions.ReadTimeoutError):
            return f"did not answer within {self.timeout:g} seconds (task_model.timeout)."
        return f"cannot be reached: {_printable(str(cause.__cause__ or cause))}."


def _token() -> str:
    token = os.environ.get(TOKEN_VARIABLE, "").strip()
    if not re.fullmatch(r"[ -~]*", token):
        raise SpecprivError(f"{TOKEN_VARIABLE} must be printable ASCII.")
    return token


def _headers() -> dict[str, str]:
    headers = {"Content-Type": "application/json"}
    return headers | {"Authorization": f"Bearer {_token()}"} if _token() else headers


def _printable(text: str) -> str:
    """The start of what a server said, fit for a terminal and without the token."""
    text = text.replace(_token(), "[token]") if _token() else text
    return "".join(filter(str.isprintable, text[:300]))
