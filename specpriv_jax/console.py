"""Progress for people. It all goes to standard error, so standard output can be piped."""

import sys
from typing import Any

from tqdm.auto import tqdm


def say(message: str) -> None:
    tqdm.write(message, file=sys.stderr)


def progress(description: str, total: int | None, **options: Any) -> Any:
    """A bar with the time left. It redraws rarely when standard error is a log file."""
    live = sys.stderr.isatty() or "ipykernel" in sys.modules
    return tqdm(
        desc=description, total=total, file=sys.stderr, mininterval=0.2 if live else 30, **options
    )
