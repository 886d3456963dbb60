"""`specpriv predict`. It uses argparse, so that a device needs no command-line library."""

import argparse
import json
import sys
from collections.abc import Sequence
from pathlib import Path

from specpriv_jax.client import transport
from specpriv_jax.client.device import Client
from specpriv_jax.client.finding import find_images
from specpriv_jax.client.terminal import write_line
from specpriv_jax.errors import SpecprivError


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
        epilog=f"A bearer token is read from {transport.TOKEN_VARIABLE}.",
        allow_abbrev=False,
    )
    parser.add_argument("bundle", type=Path, help="An exported client folder.")
    parser.add_argument("images", type=Path, nargs="+", help="Image files, or folders of them.")
    parser.add_argument("--url", required=True, help="The server, such as https://host:8000.")
    parser.add_argument("--max-bits", type=int, help="Refuse a release that uploads more bits.")
    parser.add_argument("--max-epsilon", type=float, help="Refuse a larger epsilon, or none.")
    parser.add_argument("--timeout", type=float, default=10, help="Seconds to wait (10).")
    parser.add_argument("--retries", type=int, default=2, help="Resends of the same bytes (2).")
    parser.add_argument("--json", action="store_true", help="Print a line of JSON an image.")
    return parser


def _predict(options: argparse.Namespace) -> None:
    target = transport.address(options.url)
    client = Client(options.bundle, max_bits=options.max_bits, max_epsilon=options.max_epsilon)
    files, failures = find_images(options.images), 0
    if target.scheme == "http" and not transport.is_loopback(str(target.hostname)):
        print("Warning: over plain HTTP, others can read the uploads and token.", file=sys.stderr)
    for file in files:
        try:
            upload = client.protect(file)
        except SpecprivError as error:
            write_line(f"Skipped: {error}", sys.stderr)
            failures += 1
            continue
        answer = client.send(upload, options.url, timeout=options.timeout, retries=options.retries)
        if options.json:
            print(json.dumps({"file": str(file), **answer}), flush=True)
        else:
            write_line(f"{file}\t{answer['label']}\t{max(answer['scores']):.3f}", sys.stdout)
    if failures:
        raise SpecprivError(f"{failures} of {len(files)} files could not be read.")
