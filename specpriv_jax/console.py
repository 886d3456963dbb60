"""Progress for people. It all goes to standard error, so standard output can be piped."""

import sys
import threading
from typing import Any

from tqdm.auto import tqdm

_silent = threading.Event()


def silence() -> None:
    """Ends all messages but errors, for a process whose leader reports."""
    _silent.set()


def say(message: str) -> None:
    if not _silent.is_set():
        tqdm.write(message, file=sys.stderr)


def progress(description: str, total: int | None, **options: Any) -> Any:
    """A bar with the time left. It redraws rarely when standard error is a log file."""
    live = sys.stderr.isatty() or "ipykernel" in sys.modules
    options["disable"] = options.get("disable") or _silent.is_set()
    return tqdm(
        desc=description, total=total, file=sys.stderr, mininterval=0.2 if live else 30, **options
    )
