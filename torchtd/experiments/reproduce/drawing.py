"""Lines with their intervals, from the rows of an experiment's table."""

from typing import Any

import pandas as pd
from matplotlib.axes import Axes

ALGORITHMS = {
    "td0": "TD(0)",
    "mc": "Monte Carlo",
    "lambda_return": "Offline λ-return",
    "td_lambda": "TD(λ)",
    "true_online_td_lambda": "True online TD(λ)",
    "sarsa": "Sarsa",
    "q_learning": "Q-learning",
    "expected_sarsa": "Expected Sarsa",
    "double_q": "Double Q",
}
ALPHA = "step size α"


def line(axes: Axes, rows: pd.DataFrame, x: str, **style: Any) -> None:
    (drawn,) = axes.plot(rows[x], rows["mean"], **style)
    axes.fill_between(rows[x], rows["low"], rows["high"], color=drawn.get_color(), alpha=0.2, lw=0)


def line_per_algorithm(axes: Axes, rows: pd.DataFrame, x: str, **style: Any) -> None:
    """An algorithm has the same colour in every figure."""
    colours = {"td0": "C0", "mc": "C1"}
    colours |= {"sarsa": "C0", "q_learning": "C1", "expected_sarsa": "C2", "double_q": "C3"}
    for algo, own in rows.groupby("algo", sort=False):
        line(axes, own, x, **{"label": ALGORITHMS[algo], "color": colours[algo]} | style)


def level(axes: Axes, value: float, label: str) -> None:
    axes.axhline(value, color="black", linestyle=":", linewidth=1, label=label)
