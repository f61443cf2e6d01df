"""A fit as text, as HTML and as a picture."""

import io
import sys
from typing import TYPE_CHECKING, Any

import pandas as pd

if TYPE_CHECKING:
    from PIL.Image import Image

    from torchtd.offline.result import Fit

_MOST_ROWS, _MOST_DRAWN = 20, 30
_WHOSE = {
    "td0": "the logged behaviour, by batch TD(0)",
    "mc": "the logged behaviour, by batch Monte Carlo",
    "q_learning": "the recommended policy",
    "model_optimum": "the model's optimum, which luck flatters",
}


def as_text(fit: "Fit") -> str:
    facts = _facts(fit.summary)
    width = max(map(len, facts))
    lines = "\n".join(f"{name:{width}}  {fact}" for name, fact in facts.items())
    table = _table(fit).to_string(index=False, max_rows=_MOST_ROWS, float_format="{:.5g}".format)
    # Labels and column names are the user's, and may have letters that the output cannot show.
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    return f"{table}\n\n{lines}".encode(encoding, "backslashreplace").decode(encoding)


def as_html(fit: "Fit") -> str:
    with pd.option_context("display.max_colwidth", None):
        facts = pd.Series(_facts(fit.summary)).to_frame().to_html(header=False, border=0)
    return facts + _table(fit).to_html(index=False, max_rows=_MOST_ROWS, border=0)


def picture(fit: "Fit") -> "Image":
    import PIL.Image
    from matplotlib.figure import Figure

    shown = fit.values.dropna(subset="value").nlargest(_MOST_DRAWN, "visits").sort_index()
    states = [fit.states[row] for row in shown.index]
    names = [f"{s}" if fit.policy is None else f"{s} → {fit.action(s)}" for s in states]
    starts = _estimates(fit.summary)
    rows = [*starts.values(), *shown[["value", "low", "high"]].to_numpy().tolist()]
    value, low, high = pd.DataFrame(rows, columns=range(3), dtype=float).to_numpy().T
    colours = ["tab:orange"] * len(starts) + ["tab:blue"] * len(names)

    figure = Figure((7, 1.2 + 0.24 * len(rows)), layout="constrained")
    axes, places = figure.subplots(), range(len(rows))
    axes.hlines(places, low, high, colours)
    axes.scatter(value, places, 18, colours)
    axes.set_yticks(places, [name[:40] for name in [*starts, *names]], parse_math=False)
    axes.set(ylim=(len(rows), -1), xlabel="value, with its 95% interval")
    axes.set_title(_whose(fit.summary).capitalize(), fontsize="medium")
    figure.savefig(file := io.BytesIO(), format="png", dpi=100)
    return PIL.Image.open(file).convert("RGB")


def _table(fit: "Fit") -> pd.DataFrame:
    """The values, with the recommended actions beside them."""
    if fit.policy is None:
        return fit.values
    advice = fit.policy[[*fit.summary["action_columns"], "agreement"]].astype(object)
    left = fit.values.index[fit.values["visits"] > 0]
    advice = advice.set_axis(left).reindex(fit.values.index, fill_value="")
    return pd.concat([fit.values, advice], axis="columns")


def _whose(summary: dict[str, Any]) -> str:
    if "start_value" not in summary and summary["algo"] == "q_learning":
        return _WHOSE["model_optimum"]  # which is what that name once gave
    return "the given policy" if "unsupported_share" in summary else _WHOSE[summary["algo"]]


def _estimates(summary: dict[str, Any]) -> dict[str, list[Any]]:
    """[value, low, high] of each estimate of a start value."""
    keys = "start_value", "importance_sampling", "doubly_robust", "logged_start_value"
    found = (key for key in keys if key in summary)
    return {key.replace("_", " "): [summary[key], *summary[f"{key}_interval"]] for key in found}


def _facts(summary: dict[str, Any]) -> dict[str, str]:
    facts = {"values of": f"{_whose(summary)}, with gamma {summary['gamma']:g}"}
    for name, figures in _estimates(summary).items():
        value, low, high = ("none" if each is None else f"{each:.5g}" for each in figures)
        facts[name] = value if figures[1] is None else f"{value} (95%: {low} to {high})"
    if (size := summary.get("effective_sample_size")) is not None:
        facts["effective sample"] = f"{size:,.0f} episodes, by {summary['behavior']} propensities"
    if "unsupported_share" in summary:
        share = f"{summary['unsupported_share']:.1%}"
        facts["unsupported"] = f"{share} of its steps take an action not logged in that state"
    facts["log"] = (
        f"{summary['transitions']:,} steps in {summary['episodes']:,} episodes "
        f"({summary['truncated_episodes']:,} truncated), {summary['states']:,} states"
    )
    if summary["coverage"] < 1:
        share = f"{100 * (1 - summary['coverage']):.2g}%"
        facts["unknown"] = f"{share} of its steps lead to a state that it never leaves"
    if "columns" in summary:  # which fits saved by earlier releases lack
        roles = (f"{role}={'+'.join(names)}" for role, names in summary["columns"].items())
        facts["columns"] = ", ".join(roles)
    if ignored := summary.get("ignored_columns"):
        more = f" and {len(ignored) - _MOST_ROWS:,} more" if len(ignored) > _MOST_ROWS else ""
        facts["ignored"] = ", ".join(ignored[:_MOST_ROWS]) + more
    return facts
