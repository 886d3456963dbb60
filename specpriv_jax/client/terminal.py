"""Prints text that holds users' names and labels, on any console."""

import re
from typing import TextIO

# Control codes other than tab and line feed, and the marks that reverse the direction of text.
_UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def printable(text: str, stream: TextIO) -> str:
    """`text` with control codes, and what `stream` cannot encode, spelled out as `\\x1b` is."""
    harmless = _UNSAFE.sub(lambda found: ascii(found[0])[1:-1], text)
    encoding = getattr(stream, "encoding", None) or "utf-8"
    return harmless.encode(encoding, "backslashreplace").decode(encoding)


def write_line(text: str, stream: TextIO) -> None:
    """Prints `text` at once, made `printable`."""
    print(printable(text, stream), file=stream, flush=True)
