"""A model behind the Open Inference Protocol's REST API (version 2). It needs no JAX."""

import contextlib
import dataclasses
import functools
import http.client
import json
import math
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import urllib3

from specpriv_jax.client import transport
from specpriv_jax.common.console import say
from specpriv_jax.errors import SpecprivError, unknown
from specpriv_jax.models.onnx_io.runtime import Offer, as_type, is_softmax

TOKEN_VARIABLE = "SPECPRIV_MODEL_TOKEN"
_REAL, _BYTES = {"FP16": "<f2", "FP32": "<f4", "FP64": "<f8"}, {"UINT8": "u1", "INT8": "i1"}
_TYPES = _REAL | _BYTES | {"INT32": "<i4", "INT64": "<i8"}
_JSON_LENGTH = "Inference-Header-Content-Length"  # binary tensors follow that many bytes
_PASSING = (429, 500, 502, 503, 504)  # statuses that are worth another try
_MAX_ANSWER_BYTES = 100_000_000
_BACKOFF = 0.25  # seconds, doubled at each try
_HINTS = {
    401: f" Check the token in {TOKEN_VARIABLE}.",
    403: f" Check the token in {TOKEN_VARIABLE}.",
    404: " The address of a model looks like https://host/v2/models/NAME.",
}


class Unavailable(SpecprivError):
    """The model did not get to answer."""


class _Refused(SpecprivError):
    """The server did not take a request as it was made, for the `reason` that it gave."""

    reason = ""


class _Answer(NamedTuple):
    fields: dict[str, Any]
    tensors: bytes
    is_json: bool = True


@dataclasses.dataclass
class _Learned:
    """What a server's answers have shown, since its metadata do not."""

    output_name: str | None = None  # each answer may list the outputs in another order
    is_binary: bool | None = None
    most_taken: int = 1  # inputs
    longest_taken: int = 0  # bytes
    fewest_refused: float = math.inf
    unversioned: set[str] = dataclasses.field(default_factory=set)  # routes


class _Retry(urllib3.Retry):
    def parse_retry_after(self, retry_after: str) -> float:
        """urllib3 gives up at a fraction of a second, or at a header that it cannot read."""
        if re.fullmatch(r"\s*[0-9]*\.?[0-9]+\s*", retry_after):
            return min(float(retry_after), transport.MAX_PAUSE)
        try:
            return super().parse_retry_after(retry_after)
        except urllib3.exceptions.InvalidHeader:
            return 0


def _first(offers: Sequence[Offer]) -> str:
    return offers[0].name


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
      input_shape: With -1 for a free axis. Three axes are one picture, with no batch.
      output_name: Which output to use. Without it, `choose` picks from the first answer's.
      request_size: The most inputs in one request, unless the model's batch is fixed.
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
    choose: Callable[[Sequence[Offer]], str] = dataclasses.field(default=_first, compare=False)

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
        fields = {x.name: getattr(self, x.name) for x in dataclasses.fields(self) if x.compare}
        output = self._learned.output_name
        return fields | {"input_shape": list(self.input_shape), "output_name": output}

    def with_metadata(self) -> "Endpoint":
        """The same, with the input that the server declares for the model, if it declares one."""
        metadata = self._ask("").fields
        try:
            if not metadata.get("inputs"):
                return self
            (given,) = metadata["inputs"]
            name, kind = str(given["name"]), str(given["datatype"])
            shape = tuple(map(int, given["shape"]))
            if kind not in _TYPES or len(shape) not in (3, 4):
                raise ValueError
        except (KeyError, TypeError, ValueError) as error:
            raise SpecprivError(
                f"{self.url} must take one image or one batch of images as numbers, but its "
                f"inputs are {_printable(json.dumps(metadata['inputs']))}."
            ) from error
        return dataclasses.replace(self, input_name=name, input_type=kind, input_shape=shape)

    @property
    def dtype(self) -> np.dtype:
        """The input's type."""
        return np.dtype(_TYPES[self.input_type])

    @property
    def batch_shape(self) -> tuple[int, ...]:
        """The input's shape with four axes."""
        return (1, *self.input_shape)[-4:]

    @property
    def batch(self) -> int:
        """The most inputs in one request."""
        return self.batch_shape[0] if self.batch_shape[0] > 0 else self.request_size

    def __call__(self, inputs: np.ndarray) -> np.ndarray:
        """The outputs, as float32 (n, outputs), for n inputs.

        No metadata give the largest batch or body, so requests are halved until one is taken.
        """
        learned, is_fixed = self._learned, self.batch_shape[0] > 0
        parts, done = [], 0
        while done < len(inputs):
            count = self.batch
            while count >= learned.fewest_refused:
                count //= 2
            x, was_binary = inputs[done : done + count], self._is_binary
            x = np.resize(x, (count, *x.shape[1:])) if is_fixed else x
            body = self._request(x, was_binary)
            length = sum(map(len, body))
            is_tried = len(x) <= learned.most_taken and length <= learned.longest_taken
            try:
                answer = self._ask("/infer", *body)
            except _Refused as refusal:
                if not was_binary and re.search("FP16|binary data", refusal.reason, re.IGNORECASE):
                    learned.is_binary = True
                elif is_fixed or is_tried or len(x) == 1:
                    learned.fewest_refused = math.inf  # the size was not the cause
                    raise
                else:
                    learned.fewest_refused = min(len(x), learned.fewest_refused)
                continue
            learned.most_taken = max(len(x), learned.most_taken)
            learned.longest_taken = max(length, learned.longest_taken)
            parts.append(self._outputs(answer, len(x)))
            done += len(x)
        if len({part.shape[1] for part in parts}) > 1:
            raise SpecprivError(f"{self.url} gives outputs whose shape changes between requests.")
        return np.concatenate(parts)[: len(inputs)]

    @functools.cached_property
    def _learned(self) -> _Learned:
        return _Learned(self.output_name)

    @property
    def _is_binary(self) -> bool:
        """Triton lists binary tensors as an extension. KServe asks for them when it must."""
        if self._learned.is_binary is None:
            root, is_standard, _ = self.url.partition("/v2/models/")
            extensions = ""
            with contextlib.suppress(
                SpecprivError
            ):  # a gateway may pass on only the model's routes
                if is_standard:
                    extensions = self._exchange(f"{root}/v2")[1].fields.get("extensions", "")
            self._learned.is_binary = "binary_tensor_data" in str(extensions)
        return self._learned.is_binary

    def _request(self, x: np.ndarray, is_binary: bool) -> tuple[bytes, bytes]:
        """Its JSON, and the binary tensor after it."""
        x = as_type(x, self.dtype)
        shape = x.shape[-len(self.input_shape) :]
        tensor = {"name": self.input_name, "datatype": self.input_type, "shape": shape}
        if is_binary:
            inputs = [tensor | {"parameters": {"binary_data_size": x.nbytes}}]
            request = {"inputs": inputs, "parameters": {"binary_data_output": True}}
            return json.dumps(request).encode(), x.tobytes()
        # A photo holds few different values, so each is turned into text only once.
        values, places = np.unique(x, return_inverse=True)
        data = ",".join(values.astype(str).astype(object)[places.ravel()].tolist())
        fields = json.dumps(tensor).removesuffix("}")
        return f'{{"inputs": [{fields}, "data": [{data}]}}]}}'.encode(), b""

    def _outputs(self, answer: _Answer, count: int) -> np.ndarray:
        """The chosen output of an answer for `count` inputs, as (count, outputs)."""
        try:
            outputs = {x["name"]: x for x in _unpacked(answer) if x["datatype"] in _REAL | _BYTES}
            if self._learned.output_name is None:
                real = [x for x in outputs.values() if x["datatype"] in _REAL] or outputs.values()
                offers = [Offer(x["name"], math.prod(map(int, x["shape"])) // count) for x in real]
                self._learned.output_name = self.choose(offers)
            if outputs and (name := self._learned.output_name) not in outputs:
                raise unknown(f"output of {self.url}", str(name), map(str, outputs))
            chosen = outputs[self._learned.output_name]
            data, kind = chosen["data"], chosen["datatype"]
            data = np.frombuffer(data, _TYPES[kind]) if isinstance(data, bytes) else data
            scores = np.array(data, np.float32).reshape(chosen["shape"])
        except (AttributeError, LookupError, OverflowError, TypeError, ValueError) as error:
            raise SpecprivError(
                f"{self.url} gave no output of real numbers whose data fit its shape, as the Open "
                f"Inference Protocol has them: {_printable(json.dumps(answer.fields))}"
            ) from error
        if (count > 1 and scores.shape[:1] != (count,)) or not scores.size:
            raise SpecprivError(
                f"{self.url} must give a row for each image; for {count} it gave shape "
                f"{scores.shape}."
            )
        if not np.isfinite(scores).all():
            raise SpecprivError(f"{self.url} gave outputs that are not all finite.")
        scores = scores.reshape(count, -1)
        if kind in _BYTES:  # the protocol carries no scale, but a quantised softmax has only one
            scores = ((scores - np.iinfo(_BYTES[kind]).min) / 256).astype(np.float32)
            if not is_softmax(scores):
                raise SpecprivError(
                    f"{self.url} gives bytes that are no softmax, so their scale is unknown. Serve "
                    "its scores as real numbers."
                )
        return scores

    @functools.cached_property
    def _pool(self) -> urllib3.PoolManager:
        retries = _Retry(
            self.retries,
            other=0,  # such as an untrusted certificate
            allowed_methods=None,  # asking twice changes nothing
            status_forcelist=_PASSING,
            backoff_factor=_BACKOFF,
            raise_on_status=False,
            retry_after_max=transport.MAX_PAUSE,
        )
        return urllib3.PoolManager(retries=retries, timeout=self.timeout, maxsize=8)

    def _ask(self, route: str, *body: bytes) -> _Answer:
        """The model's answer at one of its routes."""
        unversioned = self._learned.unversioned
        plain = re.sub(r"(/models/[^/]+)/versions/[^/]+$", r"\1", self.url)
        url = (plain if route in unversioned else self.url) + route
        status, answer = self._exchange(url, *body)
        if status == 501 and url != plain + route:  # KServe has one model under a name
            say(f"{url} answered 501, as a server without versions does, so {plain} is asked.")
            unversioned.add(route)
            return self._ask(route, *body)
        if status != 200:
            said = answer.fields.get("error") or answer.fields.get("detail")
            reason = _printable(str(said or http.client.responses.get(status, "")))
            message = f"{url} answered {status}: {reason.rstrip('.')}.{_HINTS.get(status, '')}"
            if status not in (400, 413, 422):
                raise Unavailable(message)
            refusal = _Refused(message)
            refusal.reason = reason
            raise refusal
        if not answer.is_json:
            raise SpecprivError(f"{url} did not answer in the Open Inference Protocol's JSON.")
        return answer

    def _exchange(
        self, url: str, request: bytes = b"", tensors: bytes = b""
    ) -> tuple[int, _Answer]:
        """A redirect is never followed: it could take the photos and the token."""
        transport.require_tls(url, self.plain_http, "task_model.plain_http=true")
        headers = {"Content-Type": "application/octet-stream" if tensors else "application/json"}
        if tensors:
            headers[_JSON_LENGTH] = str(len(request))
        if _token():
            headers["Authorization"] = f"Bearer {_token()}"
        try:
            response, content = self._fetch(url, request + tensors or None, headers)
        except urllib3.exceptions.HTTPError as error:
            raise Unavailable(f"{url} {self._failure(error)}") from error
        with contextlib.suppress(RecursionError, ValueError):
            length = int(response.headers.get(_JSON_LENGTH, len(content)))
            if isinstance(fields := json.loads(content[:length]), dict):
                return response.status, _Answer(fields, content[length:])
        return response.status, _Answer({}, b"", is_json=False)

    def _fetch(
        self, url: str, body: bytes | None, headers: Mapping[str, str]
    ) -> tuple[urllib3.BaseHTTPResponse, bytes]:
        """urllib3 tries again only until an answer begins, and this one is read up to a limit."""
        method, tries = "GET" if body is None else "POST", self.retries
        while True:
            with self._pool.request(
                method, url, body, headers=headers, redirect=False, preload_content=False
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


def _unpacked(answer: _Answer) -> Iterator[dict[str, Any]]:
    """Its outputs. A binary one gets its bytes as `data`: they lie in the outputs' order."""
    start = 0
    for output in answer.fields["outputs"]:
        size = (output.get("parameters") or {}).get("binary_data_size")
        yield output if size is None else output | {"data": answer.tensors[start : start + size]}
        start += size or 0


def _token() -> str:
    token = os.environ.get(TOKEN_VARIABLE, "").strip()
    if not re.fullmatch(r"[ -~]*", token):
        raise SpecprivError(f"{TOKEN_VARIABLE} must be printable ASCII.")
    return token


def _printable(text: str) -> str:
    """The start of what a server said, fit for a terminal and without the token."""
    text = text.replace(_token(), "[token]") if _token() else text
    return "".join(filter(str.isprintable, text[:300]))
