"""Gridworlds: reading a text map, its moves, and drawing it."""

import os
import re
import textwrap
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from torchtd.envs.finite.outcomes import Outcomes, from_flat
from torchtd.errors import UsageError

UP_RIGHT_DOWN_LEFT = ((-1, 0), (0, 1), (1, 0), (0, -1))
LEGEND = "S start, G goal, . or F floor, # wall, H hole, C cliff"
COLOURS = {
    ".": (240, 240, 235),
    "S": (150, 195, 235),
    "G": (110, 190, 120),
    "#": (70, 70, 80),
    "H": (40, 70, 130),
    "C": (200, 95, 80),
}
AGENT_COLOUR = (245, 165, 30)
METADATA = {"render_modes": ["ansi", "rgb_array"], "render_fps": 4}
_FOREIGN = re.compile(r"[^SGF.#HCsgfhc]")
_SAMPLE = 2**16  # the bytes by which a file is judged

MapSource = str | os.PathLike[str] | Sequence[str]


class Grid(NamedTuple):
    """How states lie on a board: state `row * width + column` is `cells[row][column]`."""

    cells: tuple[str, ...]  # of S G . # H C
    moves: tuple[tuple[int, int], ...]  # (rows down, columns right) for each action

    def letters(self) -> np.ndarray:
        """bytes [height, width]"""
        return np.frombuffer("".join(self.cells).encode(), "S1").reshape(len(self.cells), -1)

    def text(self, state: int) -> str:
        """The map with @ for the agent."""
        row, column = divmod(state, len(self.cells[0]))
        lines = list(self.cells)
        lines[row] = f"{lines[row][:column]}@{lines[row][column + 1 :]}"
        return "\n".join(lines) + "\n"

    def image(self, state: int) -> np.ndarray:
        """uint8 [height, width, 3]"""
        letters = self.letters()
        pixels = np.zeros((*letters.shape, 3), np.uint8)
        for letter, colour in COLOURS.items():
            pixels[letters == letter.encode()] = colour
        size = max(1, min(48, 768 // max(letters.shape)))
        pixels = pixels.repeat(size, 0).repeat(size, 1)
        if size >= 8:
            pixels[::size] = pixels[:, ::size] = 200
        top, left = (size * index for index in divmod(state, letters.shape[1]))
        inset = size // 4
        pixels[top + inset : top + size - inset, left + inset : left + size - inset] = AGENT_COLOUR
        return pixels


def read_map(source: MapSource, legend: Mapping[str, str] | None = None) -> Grid:
    """The grid drawn in a file, in a text, or in a list of lines."""
    name, meanings = "The map", _meanings(legend)
    if not isinstance(source, str | os.PathLike):
        try:
            text = "\n".join("".join(np.asarray(line).astype(str).flat) for line in source)
        except TypeError as error:
            raise UsageError(f"A map is a path, a text or its lines, not {source!r}.") from error
    elif isinstance(source, str) and (
        "\n" in source or not _FOREIGN.search(source.translate(meanings))
    ):
        text = source
    else:
        name = os.fspath(source)
        text = _text_of_file(name, bool(meanings))

    lines = text.removeprefix("\ufeff").splitlines()
    if ord(" ") in meanings:  # the margin goes first, or it would be read as cells
        lines = _without_margin(lines, meanings)
    lines = [line.translate(meanings).rstrip() for line in lines]
    rows: list[str] = []
    for number, row in enumerate(textwrap.dedent("\n".join(lines)).rstrip().split("\n"), 1):
        if not row and not rows:
            continue
        where, indent = f"{name}, line {number}, column", len(lines[number - 1]) - len(row)
        if foreign := _FOREIGN.search(row):
            raise UsageError(
                f"{where} {indent + foreign.end()}: {foreign[0]!r} is not a cell. Use {LEGEND}, "
                "or say what it is in legend."
            )
        if rows and len(row) != len(rows[0]):
            raise UsageError(
                f"{where} {indent + min(len(row), len(rows[0])) + 1}: this line has {len(row)} "
                f"cells and the first has {len(rows[0])}. Make all lines the same length."
            )
        rows.append(row.upper().replace("F", "."))
    for letter, meaning in ("S", "start"), ("G", "goal"):
        if not any(letter in row for row in rows):
            raise UsageError(f"{name} has no {meaning}; mark at least one cell {letter}.")
    return Grid(tuple(rows), UP_RIGHT_DOWN_LEFT)


def _text_of_file(path: str, has_legend: bool) -> str:
    try:
        content = Path(path).read_bytes()
    except OSError as error:
        raise UsageError(
            f"Cannot read the map {path!r}: {error.strerror}. Give a file's path, or text made of "
            f"{LEGEND}."
        ) from error
    if not has_legend and _is_data(content[:_SAMPLE].decode(errors="ignore")):
        raise UsageError(
            f"{path} is not a text map, which is the only kind of file that can be an env. If it "
            "holds an MDP, load its arrays and give them to torchtd.MDP.from_outcomes. If it is a "
            "log of steps, give it to torchtd.fit. A maze in other symbols needs MDP.from_map."
        )
    try:
        return content.decode("utf-8-sig")
    except UnicodeError as error:
        raise UsageError(f"{path} is not UTF-8 text; save it with that encoding.") from error


def _is_data(text: str) -> bool:
    """Whether it has mostly what is not a cell, in fields, in decimals or in many symbols."""
    symbols = re.sub(r"[\s,;\0]", "", text)
    foreign = _FOREIGN.findall(symbols)
    has_fields = re.search(r"[,;:\t]|\d\.\d", text) is not None
    return 2 * len(foreign) > len(symbols) and (has_fields or len(set(foreign)) > len(COLOURS))


def _meanings(legend: Any) -> dict[int, str]:
    """A legend, checked, as `str.translate` takes it."""
    if not isinstance(legend, Mapping | None):
        raise UsageError(f'legend must be a mapping such as {{"*": "#"}}, not {legend!r}.')
    for symbol, cell in (legend or {}).items():
        if len(str(symbol)) != 1 or not isinstance(cell, str) or cell[1:] or _FOREIGN.search(cell):
            raise UsageError(
                f'legend maps {symbol!r} to {cell!r}. Map one character to {LEGEND}, or to "".'
            )
    return {ord(str(symbol)): cell for symbol, cell in (legend or {}).items()}


def _without_margin(lines: list[str], meanings: dict[int, str]) -> list[str]:
    """Where a space is a cell, one that an editor stripped from a line's end is put back."""
    drawn = [number for number, line in enumerate(lines) if line.strip()] or [0]
    # Only text in a program is indented, and its first line is the empty one after the quotes.
    if lines[:1] == [""]:
        lines = textwrap.dedent("\n".join(lines)).split("\n")[: drawn[-1] + 1]
    width = max(map(len, lines), default=0) if meanings[ord(" ")] else 0
    return [
        line.ljust(width) if line or drawn[0] < number < drawn[-1] else line
        for number, line in enumerate(lines)
    ]


def destinations(grid: Grid, wind: Sequence[int] | int = 0) -> np.ndarray:
    """int [S, A]: where each move leads. `wind` [width] lifts an agent leaving that column."""
    letters = grid.letters()
    height, width = letters.shape
    row, column = np.mgrid[:height, :width]
    down, right = np.array(grid.moves).T
    to_row = np.clip((row - np.asarray(wind))[..., None] + down, 0, height - 1)
    to_column = np.clip(column[..., None] + right, 0, width - 1)
    target = (to_row * width + to_column).reshape(letters.size, -1)
    here = np.arange(letters.size)[:, None]
    return np.where(letters.ravel()[target] == b"#", here, target)


def start_of(grid: Grid) -> np.ndarray:
    """float64 [S]: uniform over the S cells."""
    starts = grid.letters().ravel() == b"S"
    return starts / starts.sum()


def map_outcomes(
    grid: Grid, slip: float, rewards: dict[str, float], wind: Sequence[int] | int = 0
) -> Outcomes:
    """A move pays `rewards` of the letter it lands on, and veers to one side with chance `slip`."""
    if not (isinstance(slip, int | float | np.number) and 0 <= slip <= 1):
        raise UsageError(f"slip is a probability, so it must be between 0 and 1; got {slip!r}.")
    letters = grid.letters().ravel()
    n_actions = len(grid.moves)
    veer, chances = ([-1, 0, 1], [slip / 2, 1 - slip, slip / 2]) if slip else ([0], [1.0])
    heading = (np.arange(n_actions)[:, None] + veer) % n_actions
    idle = ~np.isin(letters, [b"S", b"."])

    # [S, A, veers]. Every action of a cell that the agent never acts in stays there, with one
    # outcome, so that it needs no mask.
    target = destinations(grid, wind).astype(np.int32)[:, heading]
    probability = np.broadcast_to(chances, target.shape).copy()
    target[idle], probability[idle] = np.flatnonzero(idle)[:, None, None], np.arange(len(veer)) == 0
    landing = letters[target]
    landing[idle] = b" "
    pair = np.arange(letters.size * n_actions, dtype=np.int32).repeat(len(veer))
    target, probability, landing = target.ravel(), probability.ravel(), landing.ravel()

    starts = np.flatnonzero(letters == b"S")
    if len(starts) > 1 and b"C" in letters:  # a fall from a cliff has one outcome for each start
        copies = np.where(landing == b"C", len(starts), 1)
        pair, target, landing, probability = (
            values.repeat(copies) for values in (pair, target, landing, probability / copies)
        )
    fell = landing == b"C"
    target[fell] = np.resize(starts, fell.sum())

    pay = np.zeros(256)
    pay[[ord(letter) for letter in rewards]] = list(rewards.values())
    ends = (landing == b"G") | (landing == b"H") | (landing == b" ")
    return from_flat(
        *np.divmod(pair, n_actions), probability, target, pay[landing.view(np.uint8)], ends
    )
