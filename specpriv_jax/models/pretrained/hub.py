"""Fetches a network's files from the Hugging Face Hub, or finds them in its cache."""

import hashlib
import re
from pathlib import Path
from typing import NamedTuple

from specpriv_jax.errors import SpecprivError

CONFIG, WEIGHTS, PREPROCESSOR = "config.json", "model.safetensors", "preprocessor_config.json"


class Pin(NamedTuple):
    """A revision whose preprocessor file, if it has one, states ImageNet's statistics."""

    revision: str
    sha256: str  # of the weights' file


PINS = {
    "facebook/dinov2-small": Pin(
        "ed25f3a31f01632728cabb09d1542f84ab7b0056",
        "ae1e99fcefd534ed978cdeb8326f08030c96e28b7a81ffcbc98a857c84d14be1",
    ),
    "timm/mobilenetv3_small_100.lamb_in1k": Pin(
        "76b303ec28c466e9df37f4745dfb7aef20ab87ae",
        "46d2c063b18125884c48937afa4c49e18128869e52e8db96df48bf0a4d7ff697",
    ),
    "timm/mobilenetv3_large_100.ra_in1k": Pin(
        "96f46a1c52932f27492dff66c72378eb99b443a7",
        "f425af34cc1cead2b5d6211f789a1f30b94835dc32f9c0fcc5a916e4fd2dde85",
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
    name, _, revision = source.partition("@")
    pin = PINS.get(name)
    revision = revision or (pin.revision if pin else "main")
    path = _file(source, filename, revision)
    if path is None:
        raise SpecprivError(
            f"'{source}' is no folder here, and Hugging Face has no {filename} under that name "
            "(HTTP 404). Check the name and the revision. Pickled weights are never read."
        )
    if pin and revision == pin.revision and filename == WEIGHTS:
        with path.open("rb") as file:
            if hashlib.file_digest(file, "sha256").hexdigest() != pin.sha256:
                raise SpecprivError(
                    f"The cached weights of {name} are damaged. Delete {path.resolve()}, and "
                    "they are downloaded again."
                )
    return path


def preprocessor(source: str, snapshot: Path) -> Path | None:
    """The file that goes with the weights in a folder of the cache. None: there is none to heed."""
    pin, commit = PINS.get(source.partition("@")[0]), snapshot.name
    return None if pin and commit == pin.revision else _file(source, PREPROCESSOR, commit)


def _file(source: str, filename: str, revision: str) -> Path | None:
    """None if the Hub has no such file."""
    from huggingface_hub import constants, errors, hf_hub_download, try_to_load_from_cache

    constants.HF_HUB_DISABLE_TELEMETRY = True
    name = source.partition("@")[0]
    try:
        cached = try_to_load_from_cache(name, filename, revision=revision)
        if cached is None:
            return Path(hf_hub_download(name, filename, revision=revision))
        return Path(cached) if isinstance(cached, str) else None
    except Exception as error:  # the errors of its HTTP library share no base with its own
        is_wrapped = isinstance(error, errors.LocalEntryNotFoundError)
        cause = (error.__cause__ or error) if is_wrapped else error
        status = getattr(getattr(cause, "response", None), "status_code", None)
        if status == 404:
            return None
        said = "".join(filter(str.isprintable, " ".join(str(cause).split())))[:600]
        if status in (401, 403):
            raise SpecprivError(
                f"'{source}' is no folder here, and Hugging Face refuses its {filename}: {said} "
                "Check the name. A private or gated model needs HF_TOKEN, and a gated one also "
                f"that you accept its terms at https://huggingface.co/{name}."
            ) from error
        raise SpecprivError(
            f"The {filename} of {source} is not cached, and could not be downloaded from Hugging "
            f"Face ({said or type(cause).__name__}). Without a network, copy its {CONFIG}, "
            f"{WEIGHTS} and any {PREPROCESSOR} into a folder, and name that folder as the source."
        ) from error
