"""Fetches a network's files from the Hugging Face Hub, or finds them in its cache."""

import hashlib
import re
from pathlib import Path
from typing import NamedTuple

from specpriv_jax.errors import SpecprivError

CONFIG, WEIGHTS = "config.json", "model.safetensors"


class Pin(NamedTuple):
    revision: str
    sha256: str  # of the weights' file


PINS = {
    "facebook/dinov2-small": Pin(
        "ed25f3a31f01632728cabb09d1542f84ab7b0056",
        "ae1e99fcefd534ed978cdeb8326f08030c96e28b7a81ffcbc98a857c84d14be1",
    ),
    "timm/resnet18.a1_in1k": Pin(
        "491b427b45c94c7fb0e78b5474cc919aff584bbf",
        "80c49dee3da4822c009c5a7fe591e9223c5a2cfcf95a4067ca4dfb5a7b89c612",
    ),
    "timm/resnet50.a1_in1k": Pin(
        "767268603ca0cb0bfe326fa87277f19c419566ef",
        "773525d5821de224f8f30c33377b7a795d7863e08522698200d3217d3f2a41bb",
    ),
}
_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*(?<!\.onnx)(@\S+)?", re.ASCII | re.IGNORECASE)


def is_name(source: str) -> bool:
    """Whether `source` has the form `owner/model[@revision]`, and is no path that exists."""
    return bool(_NAME.fullmatch(source)) and not Path(source).exists()


def fetch(source: str, filename: str) -> Path:
    """One file of the named model. A cached copy is used without asking the Hub."""
    import huggingface_hub

    name, _, revision = source.partition("@")
    pin = PINS.get(name)
    revision = revision or (pin.revision if pin else "main")
    try:
        cached = huggingface_hub.try_to_load_from_cache(name, filename, revision=revision)
        path = Path(cached if isinstance(cached, str) else _download(name, filename, revision))
    except Exception as error:  # the errors of its HTTP library share no base with its own
        raise SpecprivError(_explained(error, source, filename)) from error
    if pin and revision == pin.revision and filename == WEIGHTS:
        with path.open("rb") as file:
            if hashlib.file_digest(file, "sha256").hexdigest() != pin.sha256:
                raise SpecprivError(
                    f"The cached weights of {name} are damaged. Delete {path.resolve()}, and "
                    "they are downloaded again."
                )
    return path


def _download(name: str, filename: str, revision: str) -> str:
    import huggingface_hub

    # One request first, since the download retries for long where there is no network.
    url = huggingface_hub.hf_hub_url(name, filename, revision=revision)
    huggingface_hub.get_hf_file_metadata(url, timeout=10)
    return huggingface_hub.hf_hub_download(name, filename, revision=revision)


def _explained(error: Exception, source: str, filename: str) -> str:
    status = getattr(getattr(error, "response", None), "status_code", None)
    if status in (401, 403, 404):
        return (
            f"'{source}' is no folder here, and Hugging Face gives no {filename} under that name "
            f"(HTTP {status}). Check the name and the revision; a private model needs HF_TOKEN."
        )
    cause = str(error).partition("\n")[0] or type(error).__name__
    return (
        f"The weights of {source} are not cached, and could not be downloaded from Hugging Face "
        f"({cause}). Without a network, copy its {CONFIG} and {WEIGHTS} into a folder, and name "
        "that folder as the source."
    )
