"""`specpriv predict`. It uses argparse, so that a device needs no command-line library."""

import argparse
import json
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from specpriv_jax.client import transport
from specpriv_jax.client.confinement import GraphStoppedError
from specpriv_jax.client.device import Client
from specpriv_jax.client.finding import find_images
from specpriv_jax.client.ledger import Ledger
from specpriv_jax.client.terminal import write_line
from specpriv_jax.errors import SpecprivError

_GROUP = 256  # photos that are encoded before any of them is sent


def main(arguments: Sequence[str]) -> int:
    """Returns the exit status."""
    options = _parser().parse_intermixed_args(arguments)
    try:
        _predict(options)
    except (SpecprivError, OSError) as error:
        write_line(f"Error: {error}", sys.stderr)
        return 2
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "specpriv predict",
        description="Encode images here, upload only the result, and print the server's answers.",
        epilog=f"A bearer token is read from {transport.TOKEN_VARIABLE}, for --url alone.",
        allow_abbrev=False,
    )
    parser.add_argument("bundle", type=Path, help="An exported client folder.")
    parser.add_argument("images", type=Path, nargs="+", help="Image files, or folders of them.")
    parser.add_argument("--url", required=True, help="The server, such as https://host:8000.")
    parser.add_argument("--max-bits", type=int, help="The most bits in an upload (the bundle's).")
    parser.add_argument("--max-epsilon", type=float, help="The largest epsilon (the bundle's).")
    parser.add_argument("--policy", help="Another task's policy.json, or a server that offers it.")
    parser.add_argument("--ledger", type=Path, help="A file that counts what each photo has spent.")
    parser.add_argument("--total-bits", type=int, help="The most bits for one photo, in all.")
    parser.add_argument("--total-epsilon", type=float, help="The most epsilon for one photo.")
    parser.add_argument("--timeout", type=float, default=10, help="Seconds to wait (10).")
    parser.add_argument("--retries", type=int, default=2, help="Resends of the same bytes (2).")
    parser.add_argument("--plain-http", action="store_true", help="Allow HTTP off loopback.")
    parser.add_argument("--json", action="store_true", help="Print a line of JSON an image.")
    return parser


def _predict(options: argparse.Namespace) -> None:
    totals = (options.total_bits, options.total_epsilon)
    is_counting = options.ledger or totals != (None, None)
    client = Client(
        options.bundle,
        max_bits=options.max_bits,
        max_epsilon=options.max_epsilon,
        policy=options.policy,
        ledger=Ledger(options.ledger, *totals) if is_counting else None,
        server=options.url,
        plain_http=options.plain_http,
        timeout=options.timeout,
        retries=options.retries,
    )
    files, failures = find_images(options.images), list[str]()
    for file, upload in _uploads(client, files, failures):
        answer = client.send(upload, options.url, timeout=options.timeout, retries=options.retries)
        if options.json:
            print(json.dumps({"file": str(file), **answer}), flush=True)
        else:
            write_line("\t".join([str(file), *_columns(answer)]), sys.stdout)
    if failures:
        raise SpecprivError(
            f"{len(failures)} of {len(files)} files were skipped. The first: {failures[0]}"
        )


def _uploads(
    client: Client, files: Sequence[Path], failures: list[str]
) -> Iterator[tuple[Path, bytes]]:
    """In groups, so that the gaps between uploads do not show what a graph did with each photo."""
    for start in range(0, len(files), _GROUP):
        ready = []
        for file in files[start : start + _GROUP]:
            try:
                ready.append((file, client.protect(file)))
            except GraphStoppedError:
                raise  # or every photo could take the whole limit
            except SpecprivError as error:
                write_line(f"Skipped: {error}", sys.stderr)
                failures.append(str(error))
        yield from ready


def _columns(answer: dict[str, Any]) -> list[str]:
    """The label and its score; for several tasks, each task's name before its own."""
    if "answers" not in answer:
        return [answer["label"], f"{max(answer['scores']):.3f}"]
    return [cell for name, own in answer["answers"].items() for cell in (name, *_columns(own))]
