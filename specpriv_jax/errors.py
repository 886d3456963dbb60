"""The one error that users are meant to see, and wording shared by its messages."""

import difflib
from collections.abc import Iterable


class SpecprivError(Exception):
    """A problem that the user can fix. The command line prints the message and exits with 2."""


class UnsuitedError(SpecprivError):
    """The data cannot support a release, however often training is tried again."""


def listed(names: Iterable[str], most: int = 8) -> str:
    """The first `most` names, and how many more there are."""
    names = list(names)
    more = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more


def spelled(name: str | None, known: Iterable[str]) -> str | None:
    """`name` as `known` spells it, where they differ only in letter case."""
    matches = [other for other in known if name and other.casefold() == name.casefold()]
    return matches[0] if len(matches) == 1 else name


def unknown(what: str, name: str, known: Iterable[str]) -> SpecprivError:
    """The error for a name that does not exist, with the nearest match and all known names."""
    names = sorted(known)
    by_case = {candidate.lower(): candidate for candidate in names}
    nearest = difflib.get_close_matches(name.lower(), by_case, n=1)
    hint = f" Did you mean '{by_case[nearest[0]]}'?" if nearest else ""
    return SpecprivError(f"Unknown {what} '{name}'.{hint} Known: {', '.join(names) or 'none'}.")
