"""The licence text and the notice that each folder of an export carries."""

import re
import textwrap
from pathlib import Path

from specpriv_jax.models.pretrained import hub
from specpriv_jax.pipeline.group import Member, TaskGroup

# No user's own LICENSE or NOTICE in the folder is replaced.
LICENCE, NOTICE = "LICENSE.specpriv.txt", "NOTICE.specpriv.txt"
_APACHE = "Its model card gives the Apache License 2.0."
_IMAGENET = (
    "It was trained on ImageNet. timm advises assuming that ImageNet's terms apply to the weights, "
    "and those allow only non-commercial research and education."
)
# By fingerprint, so that a copy in a folder is recognised.
KNOWN = {
    "4e005362eefe67e89bcb6134c92d6b22837c9d11d25885fbf2269fb3be379fb8": "facebook/dinov2-small",
    "7b29434d1438423052ac1e4f452d6f6e3323e59a2b46d10e5c3d05413850e4b5": "timm/resnet18.a1_in1k",
    "9c4568b60191ed48b2977edecd061b6c6c108ec49dce69d0b197507d1d6f3b10": "timm/resnet50.a1_in1k",
}


def added(contents: dict[str, dict[str, bytes]], group: TaskGroup) -> dict[str, dict[str, bytes]]:
    """The files of the `client` and of the `server`, each with the two more."""
    notices = {
        "client": [
            f"predict.py and specpriv_jax/ are part of specpriv-jax, under the Apache License 2.0. "
            f"Its text is in {LICENCE}."
        ],
        "server": [f"specpriv-jax made this folder. The Apache License 2.0 is in {LICENCE}."],
    }
    if source := group.config.encoder.source:
        weights = _weights(source, group.encoder.stage.custom["weights"])
        notices["client"].append(f"The encoder {weights}")
    notices["server"] += [_task_model(member) for member in group.members]
    licence = Path(__file__).with_name("Apache-2.0.txt").read_bytes()
    return {
        side: files | {LICENCE: licence, NOTICE: _text(notices[side])}
        for side, files in contents.items()
    }


def _task_model(member: Member) -> str:
    stage, subject = member.folder.task_model, f"The task model of {member.name}"
    if member.config.task_model.architecture == "probe":
        return f"{subject} {_weights(member.config.task_model.source, stage.custom['weights'])}"
    return f"{subject} was supplied or trained by whoever made this export, and has their terms."


def _weights(source: str, fingerprint: str) -> str:
    """What a graph holds of a pretrained network, and on what terms. No local path is given."""
    name = KNOWN.get(fingerprint) or (source.partition("@")[0] if hub.is_name(source) else None)
    if name is None:
        return (
            "holds a pretrained network from a local file, changed for this export. Its terms are "
            "not known here, and still apply."
        )
    terms = _APACHE if fingerprint in KNOWN else "Its licence is on that page, and still applies."
    caveat = f" {_IMAGENET}" if re.match(r"timm/.*in\d+k", name) else ""
    return (
        f"holds the weights of {name} (https://huggingface.co/{name}). They were changed: merged, "
        f"converted to ONNX and, in a client, rounded. {terms}{caveat}"
    )


def _text(paragraphs: list[str]) -> bytes:
    last = "What was fitted to data, and any stored picture, may be subject to that data's terms."
    wrap = textwrap.TextWrapper(100, break_on_hyphens=False, break_long_words=False).fill
    return ("\n\n".join(map(wrap, [*paragraphs, last])) + "\n").encode()
