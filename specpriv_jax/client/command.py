"""`specpriv predict` and `explain`, on argparse, so that a device needs no library for them."""

import argparse
import contextlib
import json
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

from specpriv_jax.client import answers, transport
from specpriv_jax.client.confinement import GraphStoppedError
from specpriv_jax.client.device import Client, UnfamiliarPhotoError, is_url
from specpriv_jax.client.finding import find_images
from specpriv_jax.client.ledger import Ledger
from specpriv_jax.client.meanings import Explanation
from specpriv_jax.client.terminal import write_line
from specpriv_jax.errors import SpecprivError

T = TypeVar("T")
_GROUP = 256  # photos that are encoded before any of them is sent


def main(arguments: Sequence[str], name: str = "predict") -> int:
    """Runs the command of that `name`, and returns the exit status."""
    parser, run = (_explain_parser, _explain) if name == "explain" else (_predict_parser, _predict)
    options = parser().parse_intermixed_args(arguments)
    try:
        run(options)
    except (SpecprivError, OSError) as error:
        write_line(f"Error: {error}", sys.stderr)
        return 2
    return 0


def _parser(name: str, description: str) -> argparse.ArgumentParser:
    """The options that decide an upload's bytes."""
    parser = argparse.ArgumentParser(
        f"specpriv {name}", description=description, allow_abbrev=False
    )
    parser.add_argument("bundle", type=Path, help="An exported client folder.")
    parser.add_argument("images", type=Path, nargs="+", help="Image files, or folders of them.")
    parser.add_argument(
        "--withhold",
        action="append",
        default=[],
        metavar="ID,ID",
        help="Concepts that are always sent as absent.",
    )
    parser.add_argument("--max-bits", type=int, help="The most bits in an upload (the bundle's).")
    parser.add_argument("--max-epsilon", type=float, help="The largest epsilon (the bundle's).")
    parser.add_argument("--ledger", type=Path, help="A file that counts what each photo has spent.")
    parser.add_argument("--json", action="store_true", help="Print a line of JSON an image.")
    return parser


def _predict_parser() -> argparse.ArgumentParser:
    parser = _parser(
        "predict", "Encode images here, upload only the result, and print the server's answers."
    )
    parser.epilog = f"A bearer token is read from {transport.TOKEN_VARIABLE}, for --url alone."
    parser.add_argument("--url", required=True, help="The server, such as https://host:8000.")
    parser.add_argument("--policy", help="Another task's policy.json, or a server that offers it.")
    parser.add_argument("--top-k", type=int, metavar="N", help="Give the N best classes.")
    parser.add_argument("--total-bits", type=int, help="The most bits for one photo, in all.")
    parser.add_argument("--total-epsilon", type=float, help="The most epsilon for one photo.")
    parser.add_argument("--timeout", type=float, default=10, help="Seconds to wait (10).")
    parser.add_argument("--retries", type=int, default=2, help="Resends of the same bytes (2).")
    parser.add_argument("--plain-http", action="store_true", help="Allow HTTP off loopback.")
    return parser


def _explain_parser() -> argparse.ArgumentParser:
    parser = _parser("explain", "Say what `predict` would upload for each image, with no network.")
    parser.add_argument("--policy", help="Another task's policy.json.")
    return parser


def _client(options: argparse.Namespace, ledger: Ledger | None, **network: Any) -> Client:
    return Client(
        options.bundle,
        max_bits=options.max_bits,
        max_epsilon=options.max_epsilon,
        policy=options.policy,
        ledger=ledger,
        withhold=",".join(options.withhold),
        **network,
    )


def _predict(options: argparse.Namespace) -> None:
    answers.require_count(options.top_k)
    totals = (options.total_bits, options.total_epsilon)
    is_counting = options.ledger or totals != (None, None)
    ledger = Ledger(options.ledger, *totals) if is_counting else None
    patience = {"timeout": options.timeout, "retries": options.retries}
    client = _client(options, ledger, server=options.url, plain_http=options.plain_http, **patience)

    def protect(file: Path) -> bytes | None:
        with contextlib.suppress(UnfamiliarPhotoError):
            return client.protect(file)
        return None

    for file, upload in _each(protect, options.images, _GROUP):
        answer = answers.UNKNOWN
        if upload:
            answer = client.send(upload, options.url, top_k=options.top_k, **patience)
        if options.json:
            print(json.dumps({"file": str(file), **answer}), flush=True)
        else:
            write_line("\t".join([str(file), *_columns(answer)]), sys.stdout)


def _explain(options: argparse.Namespace) -> None:
    if is_url(options.policy):
        raise SpecprivError(
            "explain uses no network. Save the server's /v1/policy as a file, and pass that."
        )
    client = _client(options, options.ledger and Ledger(options.ledger))
    for _, explained in _each(client.explain, options.images, 1):
        if options.json:
            print(json.dumps(explained), flush=True)
        else:
            write_line("\n".join(_lines(explained)), sys.stdout)


def _each(
    function: Callable[[Path], T], inputs: Sequence[Path], group: int
) -> Iterator[tuple[Path, T]]:
    """In groups, so that the gaps between uploads do not show what a graph did with each photo."""
    files, failures = find_images(inputs), list[str]()
    for start in range(0, len(files), group):
        ready = []
        for file in files[start : start + group]:
            try:
                ready.append((file, function(file)))
            except GraphStoppedError:
                raise  # or every photo could take the whole limit
            except SpecprivError as error:
                write_line(f"Skipped: {error}", sys.stderr)
                failures.append(str(error))
        yield from ready
    if failures:
        raise SpecprivError(
            f"{len(failures)} of {len(files)} files were skipped. The first: {failures[0]}"
        )


def _lines(explained: Explanation) -> Iterator[str]:
    yield f"{explained['file']} would send {explained['upload'] or 'nothing'}"
    if explained["values"] and not explained["concepts"]:
        yield f"  Values: {', '.join(f'{value:g}' for value in explained['values'])}"
    yield f"  {explained['meaning']}"
    for concept in explained["concepts"]:
        state = f"{concept['value']} of {concept['highest']}" if concept["value"] else "absent"
        state = "withheld" if concept["withheld"] else state
        yield f"  concept {concept['id']:<4} {state:<8} {concept['caption']}"
        if concept["value"]:
            yield from (f"{'':24}{picture}" for picture in concept["pictures"])


def _columns(answer: Mapping[str, Any]) -> list[str]:
    """Each label and its score; for several tasks, each task's name before its own."""
    if answer.get("unknown"):
        return ["unknown", "unlike the photos that this client was made for; nothing was sent"]
    if "top" in answer:
        return [cell for x in answer["top"] for cell in (x["label"], f"{x['score']:.3f}")]
    if "answers" not in answer:
        return [answer["label"], f"{max(answer['scores']):.3f}"]
    return [cell for name, own in answer["answers"].items() for cell in (name, *_columns(own))]
