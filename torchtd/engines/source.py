"""The body of a Python function, written line by line."""

import itertools
from collections.abc import Iterator
from contextlib import contextmanager


class Source:
    def __init__(self) -> None:
        self._lines: list[str] = []
        self._depth = 1
        self._counter = itertools.count()

    def line(self, text: str) -> None:
        self._lines.append("    " * self._depth + text)

    def assign(self, expression: str) -> str:
        """Give `expression` a new name, and return it."""
        name = f"v{next(self._counter)}"
        self.line(f"{name} = {expression}")
        return name

    @contextmanager
    def under(self, header: str) -> Iterator[None]:
        self.line(f"{header}:")
        self._depth += 1
        yield
        self._depth -= 1

    def function(self, signature: str) -> str:
        return "\n".join([f"def {signature}:", *self._lines, ""])
