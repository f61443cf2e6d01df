"""What `fit` returns, and its files."""

import functools
import json
import os
from collections.abc import Hashable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import duckdb
import numpy as np
import pandas as pd

from torchtd.errors import UsageError
from torchtd.files import replacing, require_room, spreadsheet_safe, unwritable, write_atomically
from torchtd.offline.sources import database

FILES = ["summary.json"] + [
    f"{t}.{kind}" for t in ("values", "policy") for kind in ("csv", "parquet")
]


@dataclass(frozen=True, eq=False, repr=False)
class Fit:
    """Values fitted to a log, with the user's own labels."""

    values: pd.DataFrame  # state, value, low, high, visits
    policy: pd.DataFrame | None  # state, action, value, agreement, visits; None for prediction
    summary: dict[str, Any]

    def value(self, state: Hashable) -> float:
        """V(state), or NaN if the log never leaves it. A label in several columns is a tuple."""
        return _look_up(self._values, state)

    def action(self, state: Hashable) -> Any:
        """The recommended action."""
        return _look_up(self._actions, state)

    @functools.cached_property
    def _values(self) -> dict[Hashable, float]:
        states = _labels(self.values[self.summary["state_columns"]])
        return dict(zip(states, self.values["value"], strict=True))

    @functools.cached_property
    def _actions(self) -> dict[Hashable, Any]:
        if self.policy is None:
            raise UsageError(f"{self.summary['algo']} gives no policy; fit with 'q_learning'.")
        columns = (self.policy[self.summary[key]] for key in ("state_columns", "action_columns"))
        return dict(zip(*map(_labels, columns), strict=True))

    def save(self, out: str | os.PathLike[str]) -> None:
        """Write the tables as CSV and Parquet, and summary.json, to a folder without results."""
        folder = Path(out)
        require_room(folder, FILES)
        try:
            folder.mkdir(parents=True, exist_ok=True)
            (folder / "values.csv").touch(exist_ok=False)  # of two fits at once, one gets here
        except OSError as error:
            raise unwritable(folder, error) from error
        try:
            for name, table in {"values": self.values, "policy": self.policy}.items():
                if table is not None:
                    _write(table, folder / name)
            write_atomically(folder / "summary.json", json.dumps(self.summary, indent=2).encode())
        except BaseException as error:
            for name in FILES:
                (folder / name).unlink(missing_ok=True)
            if isinstance(error, OSError | duckdb.IOException):
                raise unwritable(folder, error) from error
            raise

    def __repr__(self) -> str:
        tables = [table for table in (self.values, self.policy) if table is not None]
        facts, coverage = self.summary, self.summary["coverage"]
        lines = [
            f"Batch {facts['algo']} with gamma {facts['gamma']:g} converged in {facts['sweeps']:,} "
            f"sweeps of {facts['transitions']:,} transitions in {facts['episodes']:,} episodes "
            f"({facts['truncated_episodes']:,} truncated).",
            f"Coverage: the log leaves {facts['states']:,} of the "
            f"{facts['states'] + facts['states_never_left']:,} states it enters; {coverage:.2%} of "
            "its transitions end or lead to one of those.",
            f"low to high is a 95% interval, from {facts['n_envs']:,} resamples of the episodes.",
        ]
        shown = [table.to_string(index=False, max_rows=20) for table in tables]
        return "\n\n".join([*shown, "\n".join(lines)])


def _write(table: pd.DataFrame, stem: Path) -> None:
    # Parquet has no type for these labels, such as the intervals that pandas.cut makes.
    foreign = ("interval", "period", "mixed-integer")
    as_text = {name: str for name in table if pd.api.types.infer_dtype(table[name]) in foreign}
    with replacing(stem.with_suffix(".parquet")) as partial, database() as connection:
        connection.from_df(table.astype(as_text)).write_parquet(str(partial.absolute()))
    escaped = table.apply(
        lambda cells: cells.map(spreadsheet_safe) if cells.dtype.kind == "O" else cells
    )
    with replacing(stem.with_suffix(".csv")) as partial:
        # With both line ends in use, a label that holds either is quoted.
        escaped.rename(columns=spreadsheet_safe).to_csv(partial, index=False, lineterminator="\r\n")


def _labels(columns: pd.DataFrame) -> list[Any]:
    rows = columns.itertuples(index=False, name=None)
    return list(rows) if columns.shape[1] > 1 else [row[0] for row in rows]


def _look_up(table: dict[Hashable, Any], state: Hashable) -> Any:
    state = tuple(state) if isinstance(state, list | np.ndarray) else state
    if state not in table:
        examples = [repr(known) for known, _ in zip(table, range(20), strict=False)]
        raise UsageError(
            f"The log has no steps from state {state!r}. Its states include {', '.join(examples)}."
        )
    return table[state]
