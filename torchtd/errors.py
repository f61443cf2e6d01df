"""How torchtd tells users about their mistakes, and about what it decided for them."""

import difflib
import logging
from collections.abc import Iterable

notice = logging.getLogger("torchtd").warning


class UsageError(ValueError):
    """A mistake in the user's input. Commands print its message and exit with status 2."""


def unknown(kind: str, name: object, known: Iterable[str]) -> UsageError:
    """The error for a name that is not among `known`, with the nearest ones."""
    spellings = {option.lower(): option for option in known}
    close = difflib.get_close_matches(str(name).lower(), spellings, n=3)
    if close:
        mend = f"Did you mean {' or '.join(spellings[match] for match in close)}?"
    else:
        mend = f"Choose from {', '.join(spellings.values())}."
    return UsageError(f"Unknown {kind} {name!r}. {mend}")
