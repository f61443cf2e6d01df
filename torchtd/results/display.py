"""A run's summary for a reader: in the terminal, and in a notebook."""

import base64
import html
import io
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np
import torch

from torchtd import exact
from torchtd.errors import UsageError
from torchtd.results.scores import SCORES, STOCHASTIC
from torchtd.results.statistics import median, ranked
from torchtd.results.summary import best_measurement

if TYPE_CHECKING:
    from torchtd.results.run import Run

Row = tuple[str, str]


def aligned(rows: Sequence[Sequence[str]]) -> str:
    """The rows as lines, in columns."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def as_html(run: "Run") -> str:
    """The summary, over the curves."""
    cell = '<td style="text-align: left">{}</td>'
    rows = ("".join(cell.format(html.escape(text)) for text in row) for row in summary_rows(run))
    run.plot().savefig(png := io.BytesIO(), format="png", dpi=90)
    source = f"data:image/png;base64,{base64.b64encode(png.getvalue()).decode()}"
    table = "".join(f"<tr>{row}</tr>" for row in rows)
    return f'<table>{table}</table><img alt="learning curves" src="{source}">'


def summary_rows(run: "Run") -> list[Row]:
    """Labels and what follows them. Each figure says what it is of."""
    facts, seconds = run.summary, run.execution.train_seconds
    speed = f" ({facts['total_steps'] / seconds:,.0f} steps/s)" if seconds else ""
    rows = [
        ("trained", f"{facts['algo']} on {facts['env']}, {_count(run.n_envs, 'learner')}"),
        ("steps", f"{facts['total_steps']:,} in {seconds:.2f} s{speed}"),
    ]
    if not run.finished:
        record = run.record
        rows.append(("stopped", f"at {run.execution.reached:,} of {record.budget:,} {record.unit}"))
    if run.record.policy is not None:
        rows += _prediction(run)
    elif facts["never_finishes"] is not None:  # it has been scored
        rows += [*_earnings(run), *_shares(run), *_unfinished(run)]
    rows += [*_online(run), *_errors(run), *_trouble(run)]
    return rows + ([("saved in", str(run.folder))] if run.folder else [])


def _earnings(run: "Run") -> Iterator[Row]:
    """The headline score and its optimum, and then the other one where there are both."""
    hidden = ", even if it saw the hidden state" * bool(run.mdp and run.mdp.row is not None)
    optima = {
        "greedy_return": ("optimal_return", f"the most that any policy can expect{hidden}"),
        "reward_per_step": (
            "optimal_reward_per_step",
            "the most of any policy",
            "optimal per step",
        ),
    }
    name = run.headline
    if run.summary[f"{name}_median"] is None:
        yield SCORES[name].title, "none for the median learner, whose policy may never finish"
    else:
        text = f"{_median(run, name)} for the median learner's policy, {_how(run)}"
        yield SCORES[name].title, text
        if run.n_envs > 1:
            yield "", _spread(run, name)
    yield from _best_learner(run)
    if run.summary[f"{STOCHASTIC[name]}_median"] is not None:
        text = f"{_median(run, STOCHASTIC[name])} for the median learner, drawing its actions"
        yield SCORES[STOCHASTIC[name]].title, f"{text}, {'exactly' if run.mdp else 'by rollouts'}"
    yield from _fact(run, *optima.pop(name))
    for other, optimum in optima.items():
        if run.continuing and run.summary[f"{other}_median"] is not None:
            yield SCORES[other].title, f"{_median(run, other)} (median)"
            yield from _fact(run, *optimum)


def _best_learner(run: "Run") -> Iterator[Row]:
    """Its own score, since its policy is the one that `run.policy` gives."""
    facts = run.summary
    if facts["best_learner"] is None or (run.mdp and run.n_envs == 1):
        return
    whose = f"for learner {facts['best_learner']}"
    if run.mdp and facts["best_score"] is None:
        yield "best learner", f"none {whose}, whose policy may never finish"
    elif run.mdp:
        yield "best learner", f"{number(facts['best_score'])} {whose}, exactly"
    elif fresh := best_measurement(run):
        per_step = fresh.score == "reward_per_step"
        extent = _count(
            *((fresh.steps, "fresh step") if per_step else (fresh.episodes, "fresh episode"))
        )
        figures = f"{number(fresh.value)} (95%: {number(fresh.low)} to {number(fresh.high)})"
        if np.isnan(fresh.value):
            yield "best learner", f"none {whose}, whose policy did not always finish fresh episodes"
        else:
            yield "best learner", f"{figures} {whose}, over {extent}"


def _shares(run: "Run") -> Iterator[Row]:
    facts = run.summary
    if facts["at_optimum"] is not None:
        text = f"{share(facts['at_optimum'])} of the policies"
        # A policy that is optimal for a short sight can earn far less than the optimal return.
        if facts["optimal_value"] is not None and np.ndim(run.settings.gamma) == 0:
            text += f" for gamma {run.settings.gamma}"
        if facts["optimality_gap_median"]:
            unit = "reward per step" if run.record.average_reward else "value at the start"
            if facts["optimal_value"] is None and not run.record.average_reward:  # V* is infinite
                unit = "return" if facts["time_limit"] else "reward per step"
            text += f"; the median one is {_median(run, 'optimality_gap')} short in {unit}"
        yield "at the optimum", text


def _unfinished(run: "Run") -> Iterator[Row]:
    """The policies that never finish, unless going on is what the task asks for."""
    stuck, returns = run.scores["never_finishes"] == 1, run.scores["greedy_return"]

    def row(which: torch.Tensor, text: str) -> Row:
        return "never finish", f"{share(which.double().mean().item())} of the policies {text}"

    if not stuck.any():
        return
    if run.record.average_reward:
        if _can_terminate(run):
            yield row(stuck, "may not terminate, which reward per step does not hold against them")
    elif run.continuing:
        return
    elif run.scores["optimal_return"].isposinf().any():
        yield row(stuck, "may not terminate, so have no return; going on can earn without bound")
    elif (endless := stuck & returns.isnan()).any():
        yield row(endless, "may not terminate; they count as the worst")
    elif run.mdp:
        if _optimum_finishes(run):
            yield row(stuck, "may not terminate; they count up to the time limit")
    elif _cut_off_by_failing(run, stuck):
        yield row(stuck, "were cut off in every episode")


def _can_terminate(run: "Run") -> bool:
    if run.mdp:
        return not exact.never_ends(run.mdp.at().staying_in_traps())
    return bool((run.results["episodes"] > run.results["truncations"]).any())


def _optimum_finishes(run: "Run") -> bool:
    assert run.mdp
    try:
        best = exact.solve_mdp(run.mdp.at(), float(np.max(run.settings.gamma)))
    except UsageError:  # going on for ever earns without bound
        return False
    return bool(exact.greedy_returns(run.mdp.at(), best.policy[None])[1][0])


def _cut_off_by_failing(run: "Run", stuck: torch.Tensor) -> bool:
    """Without a model, whether there seems to be an end that the `stuck` [n_envs] policies miss."""
    returns = run.scores["greedy_return"]
    if not stuck.all():
        return bool(returns[stuck].median() < returns[~stuck].median())
    if _can_terminate(run):  # lasting is the aim only if it is paid for
        return bool(returns.median() <= 0)
    # No end was ever seen. If every episode cost the same, the goal has not been found yet.
    return bool(returns.max() <= 0 and returns.allclose(run.scores["online_return"]))


def _how(run: "Run") -> str:
    if run.mdp:
        return "exactly"
    if run.headline == "reward_per_step":
        return "by a rollout"
    played = run.scores["episodes_played"]
    if played.isnan().all():
        return "by rollouts"
    fewest, most = int(played.min()), int(played.max())
    return f"over {f'{fewest:,} to ' * (fewest < most)}{_count(most, 'episode')} each"


def _spread(run: "Run", name: str) -> str:
    """The mean is left out where a few learners decide it, or some have no score."""
    values = ranked(run.scores[name].numpy())
    cut = len(values) // 20
    low, high = values[cut], values[-1 - cut]
    if not np.isfinite(low):
        return f"{share(float(np.isfinite(values).mean()))} of the learners have one"
    text = f"{'90% of the' if cut else 'the'} learners: {number(low)} to {number(high)}"
    if name == "greedy_return" and np.isfinite(values).all():
        mean, ends = run.summary[name], run.summary["greedy_return_interval"]
        if mean >= low - (high - low) - 0.01 * abs(low):
            return f"{text}; mean {number(mean)} (95%: {' to '.join(map(number, ends))})"
        return f"{text}; the worst: {number(values[0])}"
    return text


def _prediction(run: "Run") -> Iterator[Row]:
    yield from _fact(run, "policy_return", "the evaluated policy's, exactly")
    yield from _fact(run, "policy_reward_per_step", "the evaluated policy's", "reward per step")


def _online(run: "Run") -> Iterator[Row]:
    per_step = run.continuing and (run.headline != "greedy_return" or not run.record.time_limit)
    name = "online_reward_per_step" if per_step else "online_return"
    parts = [
        f"{_median(run, score)} {when}"
        for score, when in ((f"final_{name}", "in the last tenth"), (name, "over all training"))
        if run.summary[f"{score}_median"] is not None
    ]
    if parts:
        whose = "" if run.settings.behavior is None else "the behaviour's: "
        text = f"{whose}{', '.join(parts)} (median{'s' * (len(parts) > 1)})"
        yield "online per step" if per_step else "online return", text
    if run.summary["regret"] is not None:
        yield "regret", f"{_median(run, 'regret')} over all training (median)"


def _errors(run: "Run") -> Iterator[Row]:
    if "exact values" not in run.record.traits or run.scores["start_value_bias"].isnan().all():
        return
    whose = "an optimal" if run.record.policy is None else "the evaluated"
    error, bias = _median(run, "value_error"), _median(run, "start_value_bias")
    yield "value error", f"{error} RMS, in the states that {whose} policy visits (median)"
    yield "start value bias", f"{bias}, learned less exact (median)"


def _trouble(run: "Run") -> Iterator[Row]:
    facts = run.summary
    if facts["truncated_episodes"] and not run.continuing:
        limit = f"{'time limit' if facts['time_limit'] else 'cap'} of {facts['episode_cap']:,}"
        cut = f"{facts['truncated_episodes']:,} episodes ({share(facts['truncated_share'])})"
        by_env = not (run.mdp or facts["time_limit"])
        yield "truncated", f"{cut} of training, by {'the env or ' * by_env}the {limit} steps"
    if facts["diverged_learners"]:
        yield "diverged", _count(facts["diverged_learners"], "learner")


def _fact(run: "Run", name: str, what: str, label: str = "") -> Iterator[Row]:
    """A figure of the task, which differs among learners only if their tasks do."""
    if run.summary[name] is not None:
        several = len(run.scores[name].unique()) > 1
        text = (
            f"{number(median(run.scores[name].numpy()))}, {what}{' (in the median task)' * several}"
        )
        yield label or SCORES[name].title, text


def _count(n: int, noun: str) -> str:
    return f"{n:,} {noun}{'s' * (n != 1)}"


def _median(run: "Run", name: str) -> str:
    return number(run.summary[f"{name}_median"])


def number(value: float | None) -> str:
    """To five digits."""
    return "none" if value is None or not np.isfinite(value) else f"{value:.5g}"


def share(part: float) -> str:
    """As a percentage, which is never rounded up to 100."""
    return f"{100 * (part if part == 1 else min(part, 0.999)):.3g}%"
