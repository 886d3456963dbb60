"""`specpriv_jax.export`: one release as a client folder and a server folder."""

import hashlib
import json
from pathlib import Path

from specpriv_jax import errors
from specpriv_jax.client import meanings
from specpriv_jax.client.bundle import MANIFEST, Bundle
from specpriv_jax.client.manifest import POLICY, POLICY_FILE
from specpriv_jax.client.randomiser import keep_probability
from specpriv_jax.client.vetting import vet
from specpriv_jax.deploy import graphs, licences
from specpriv_jax.deploy.explaining import explaining_files
from specpriv_jax.deploy.replacing import replace_folders
from specpriv_jax.errors import SpecprivError
from specpriv_jax.pipeline.deriving import CARRIED, GIVEN
from specpriv_jax.pipeline.group import TaskGroup
from specpriv_jax.pipeline.layout import TaskNames
from specpriv_jax.pipeline.lookup import holds_training_photos
from specpriv_jax.pipeline.releasing import open_release
from specpriv_jax.pipeline.run import Run, group_of
from specpriv_jax.releases.fitted import Release

MAX_ACCURACY_LOSS = 0.15
_SIDES = ("client", "server")
_LAUNCHER = '''"""python predict.py IMAGE_OR_FOLDER... --url URL

It needs Python 3.11 or later, and: pip install numpy pillow onnxruntime
"""

import sys
from pathlib import Path

from specpriv_jax.client import command

sys.exit(command.main([str(Path(__file__).parent), *sys.argv[1:]]))
'''


def export(
    run: str | Path | Run,
    out: str | Path,
    *,
    task: TaskNames = None,
    release: str | None = None,
    force: bool = False,
) -> None:
    """Writes `out/client` and `out/server`, which need neither the run nor its data.

    A failure leaves an earlier export there as it was.

    Args:
      run: A run's folder, or a loaded run, which is how custom networks are passed.
      out: The folder for both.
      task: Needed where the run has several. A list names tasks that share an upload.
      release: Defaults to the loaded run's, or else the run's own choice.
      force: Allows somebody's picture in the server, a release that is far below `raw` or can never
        answer some class, or replacing another export.
    """
    opened, folder = group_of(run, task), Path(out).expanduser()
    chosen = open_release(opened, release or (run.release if isinstance(run, Run) else None))
    if not chosen.format.length:
        raise SpecprivError(f"Release {chosen.name} keeps no dimension, so it can answer nothing.")
    if chosen.description.concepts and GIVEN in chosen.results:
        raise SpecprivError(
            f"Release {chosen.name} was given other weights, and a client reads its concepts from "
            "the run's dictionary. Save the run, and train it with --refit."
        )
    objections = _objections(opened, chosen) + _occupants(folder, chosen)
    if objections and not force:
        raise SpecprivError(f"{' '.join(objections)} Pass --force to export it anyway.")
    client = graphs.client_side(opened, chosen)
    for name, graph in client.files.items():
        vet(graph, f"The client's {name}")
    client.files.update(explaining_files(opened, chosen, "dictionary" in client.manifest))
    server = graphs.server_side(opened, chosen)
    if policy := graphs.policy_file(client):
        server.files[POLICY_FILE] = policy
        server.manifest["files"][POLICY_FILE] = hashlib.sha256(policy).hexdigest()
    contents = {"client": _files(client) | _client_code(), "server": _files(server)}
    replace_folders(folder, licences.added(contents, opened), is_ours=_is_exported)


def _objections(group: TaskGroup, release: Release) -> list[str]:
    """Why the release should not be shipped."""
    found = [f"Release {release.name} {x}" for x in release.description.objections]
    results, upload = release.results, release.format
    if release.config.hide and results.keys() & {GIVEN, CARRIED}:
        found.append(
            f"Release {release.name} was fitted to hide {', '.join(release.config.hide)} under "
            "other weights, and may no longer. Save the run, and train it with --refit."
        )
    for member in group.members:
        if member.model.export and holds_training_photos(member):
            found.append(
                f"The server for {member.name} would hold photos from the training data. Name a "
                "folder of public pictures as gallery.source instead."
            )
        raw = member.folder.task_model.results["validation_balanced_accuracy"]
        mean = results["validation_balanced_accuracy"]
        score = results.get("validation_by_task", {}).get(member.name, mean)
        if upload.epsilon is not None:  # an upload drawn at random scores chance
            keep = float(keep_probability(upload.count, upload.epsilon))
            score = keep * score + (1 - keep) / len(member.task.classes)
        if score < raw - MAX_ACCURACY_LOSS:
            found.append(
                f"Release {release.name} has balanced accuracy {score:.3f} for {member.name} on "
                f"validation data{' once randomised' if upload.epsilon else ''}, far below raw's "
                f"{raw:.3f}."
            )
    return found


def _occupants(folder: Path, release: Release) -> list[str]:
    """Another export may be replaced with `force`. Anything else never is."""
    found = []
    for side in _SIDES:
        if not any((folder / side).glob("*")):
            continue
        if not (folder / side / MANIFEST).exists():
            raise SpecprivError(f"{folder / side} holds other files. Choose another --out.")
        try:
            if Bundle.open(folder / side, side).format != release.format:
                found = [f"{folder} holds another export, whose clients would stop working."]
        except SpecprivError as error:
            found = [f"{folder} holds an export that cannot be read ({error})."]
    return found


def _files(side: graphs.Side) -> dict[str, bytes]:
    return side.files | {MANIFEST: (json.dumps(side.manifest, indent=1) + "\n").encode()}


def _is_exported(name: str) -> bool:
    """Whether an earlier export wrote the file or folder of this name, rather than its user."""
    graph = name.lstrip("0123456789.") in (*graphs.PLAIN_STEPS, POLICY)
    return graph or name in (POLICY_FILE, meanings.FILE, meanings.PICTURES, "specpriv_jax")


def _client_code() -> dict[str, bytes]:
    package = Path(errors.__file__).parent
    files = [package / "errors.py", *package.glob("client/*.py")]
    code = {file.relative_to(package.parent).as_posix(): file.read_bytes() for file in files}
    return code | {"specpriv_jax/__init__.py": b"", "predict.py": _LAUNCHER.encode()}
