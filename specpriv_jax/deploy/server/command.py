"""`specpriv serve`, on argparse, so that a server folder needs no library for it."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from specpriv_jax.client.terminal import write_line
from specpriv_jax.errors import SpecprivError


def main(arguments: Sequence[str], own: Path | None = None) -> int:
    """Serves until it is stopped. `own` is the server folder that this code was copied into."""
    options = vars(_parser(own).parse_intermixed_args(arguments))
    folders = [own, *options.pop("bundles")] if own else options.pop("bundles")
    try:
        from specpriv_jax.deploy.server.listening import serve

        serve(folders, **options)
    except ModuleNotFoundError as error:
        needed = f"-r {own / 'requirements.txt'}" if own else "'specpriv-jax[serve]'"
        write_line(f"Error: Serving needs {error.name}: pip install {needed}", sys.stderr)
        return 2
    except (SpecprivError, OSError) as error:
        write_line(f"Error: {error}", sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    return 0


def _parser(own: Path | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "serve.py" if own else "specpriv serve",
        description="Answer uploads over HTTP. If SPECPRIV_TOKEN is set, requests must bear it.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    listed = "Earlier exports' server folders." if own else "Server folders, the current one first."
    add("bundles", type=Path, nargs="*" if own else "+", metavar="DIR", help=listed)
    add("--web", type=Path, metavar="FOLDER", help="An exported page, to serve at /.")
    add(
        "--allow-origin",
        action="append",
        default=[],
        dest="origins",
        metavar="ORIGIN",
        help="Another site whose pages may upload. Repeat it for several.",
    )
    add("--host", default="127.0.0.1", help="The address to listen on (127.0.0.1).")
    add("--port", type=int, default=8000, help="0 takes a free one (8000).")
    add("--certificate", type=Path, help="A PEM chain, for HTTPS.")
    add("--key", type=Path, help="The certificate's private key.")
    add("--plain-http", action="store_true", help="Allow listening off loopback without TLS.")
    add("--no-token", action="store_true", help="Allow listening off loopback without a token.")
    return parser
