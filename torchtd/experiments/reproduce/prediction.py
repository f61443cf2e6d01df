"""The random walks: TD against Monte Carlo, online and in batch, and all that lies between."""

from typing import Any

import numpy as np
import pandas as pd
import torch
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from tqdm import trange

import torchtd
from torchtd.experiments.reproduce.drawing import (
    ALGORITHMS,
    ALPHA,
    COLOUR,
    line,
    line_per_algorithm,
)
from torchtd.experiments.reproduce.experiment import Expected, Experiment, means, select

WALK, WALK_EPISODES, WALK_INIT = "torchtd/RandomWalk-v0", 100, 0.5
RMS, EARLY_RMS = "RMS error", "RMS error, first 10 episodes"
# Finer near zero, where the long backups are at their best.
ALPHAS = [0.0, 0.01, 0.02, 0.03, 0.075, *(step / 20 for step in range(1, 21))]


def _true_values() -> torch.Tensor:
    return torchtd.solve(WALK, gamma=1, policy="uniform").v


def random_walk(**job: Any) -> pd.DataFrame:
    walk: dict[str, Any] = {"env": WALK, "gamma": 1, "init": WALK_INIT, "episodes": WALK_EPISODES}
    walk |= {"evaluations": WALK_EPISODES, "snapshots": [0, 1, 10, 100], **job}
    td = torchtd.sweep("td0", alpha=[0.05, 0.1, 0.15], **walk)
    mc = torchtd.sweep("mc", alpha=[0.01, 0.02, 0.03, 0.04], **walk)
    episodes, states = np.arange(1, WALK_EPISODES + 1), np.arange(5)
    parts = [
        means(RMS, run.curves["eval/rms_error"], **td.cell(run), episode=episodes)
        for run in (*td, *mc)
    ]
    for at, v in td.select(alpha=0.1).snapshots.items():
        labels = {"algo": "td0", "alpha": 0.1, "episode": at, "state": states}
        parts += [means("estimate", v, **labels), means("one learner's estimate", v[:1], **labels)]
    return pd.concat([*parts, means("true value", _true_values()[None], state=states)])


def plot_random_walk(table: pd.DataFrame, figure: Figure) -> None:
    left, right = figure.subplots(1, 2)
    for episode, rows in select(table, "one learner's estimate").groupby("episode"):
        line(left, rows, "state", marker="o", label=f"after episode {episode:g}")
    line(left, select(table, "true value"), "state", color="black", ls=":", label="true values")
    left.set(title="One TD(0) learner, α = 0.1", xlabel="state", ylabel="estimated value")
    left.set_xticks(range(5), "ABCDE")
    for algo in ("td0", "mc"):
        by_alpha = select(table, RMS, algo=algo).groupby("alpha")
        for (alpha, rows), dashes in zip(by_alpha, ("-", "--", "-.", ":"), strict=False):
            label = f"{ALGORITHMS[algo]}, α = {alpha}"
            line(right, rows, "episode", color=COLOUR[algo], linestyle=dashes, label=label)
    right.set(title="All learners", xlabel="episodes", ylabel=RMS, ylim=(0, 0.25))
    left.legend()
    right.legend(fontsize="small")


def batch_updating(n_envs: int, progress: bool, **job: Any) -> pd.DataFrame:
    """Each learner's states get labels of their own, so that one fit serves all the learners."""
    log = torchtd.collect(WALK, episodes=n_envs * WALK_EPISODES, **job)
    log["age"], log["learner"] = divmod(log["episode"], n_envs)
    log["label"] = 5 * log["learner"] + log["state"]
    truth = _true_values()

    def error(algo: Any, episodes: int) -> torch.Tensor:
        """[n_envs]. A state not yet visited keeps its first estimate."""
        seen = log.loc[log["age"] < episodes, ["episode", "label", "reward", "terminated"]]
        fitted = torchtd.fit(seen, algo, gamma=1, state="label", n_envs=1).values
        v = fitted.set_index("state")["value"].reindex(range(5 * n_envs), fill_value=WALK_INIT)
        table = torch.tensor(v.to_numpy(), device="cpu").view(n_envs, 5)
        return (table - truth).square().mean(1).sqrt()

    return pd.concat(
        means(RMS, error(algo, episodes), algo=algo, episode=episodes)
        for episodes in trange(
            1, WALK_EPISODES + 1, disable=None if progress else True, leave=False
        )
        for algo in ("td0", "mc")
    )


def plot_batch_updating(table: pd.DataFrame, figure: Figure) -> None:
    axes = figure.subplots()
    line_per_algorithm(axes, table, "episode")
    axes.set(xlabel="episodes in the batch", ylabel=RMS, ylim=(0, None))
    axes.legend()


def _early_errors(algo: str | list[str], **settings: Any) -> pd.DataFrame:
    walk: dict[str, Any] = {"gamma": 1, "episodes": 10, "evaluations": 10, "keep": "curves"}
    study = torchtd.sweep(algo, "torchtd/RandomWalk19-v0", alpha=sorted(ALPHAS), **walk, **settings)
    return pd.concat(
        means(EARLY_RMS, run.curves["eval/rms_error"].mean(1), **study.cell(run)) for run in study
    )


def _plot_sensitivity(axes: Axes, table: pd.DataFrame, setting: str, symbol: str) -> None:
    groups = table.groupby(setting)
    colours = colormaps["viridis"](np.linspace(0, 0.9, len(groups)))
    for (value, rows), colour in zip(groups, colours, strict=True):
        # Off the top, learners diverge, and their mean and its interval are too large to draw.
        shown = rows.assign(mean=rows["mean"].fillna(np.inf).clip(upper=2))
        shown.loc[~(rows["mean"] < 0.55), ["low", "high"]] = np.nan
        line(axes, shown, "alpha", color=colour, label=f"{symbol} = {value:g}")
    axes.set(xlabel=ALPHA, xlim=(0, 1), ylim=(0.24, 0.55))


def n_step(**job: Any) -> pd.DataFrame:
    return _early_errors("n_step_td", n_step=[2**power for power in range(10)], **job)


def plot_n_step(table: pd.DataFrame, figure: Figure) -> None:
    axes = figure.subplots()
    _plot_sensitivity(axes, table, "n_step", "n")
    axes.set(ylabel=EARLY_RMS)
    figure.legend(loc="outside right center")


def td_lambda(**job: Any) -> pd.DataFrame:
    algos = ["lambda_return", "td_lambda", "true_online_td_lambda"]
    return _early_errors(algos, lam=[0.0, 0.4, 0.8, 0.9, 0.95, 0.975, 0.99, 1.0], **job)


def plot_td_lambda(table: pd.DataFrame, figure: Figure) -> None:
    panels = figure.subplots(1, 3, sharey=True)
    for axes, (algo, rows) in zip(panels, table.groupby("algo", sort=False), strict=True):
        _plot_sensitivity(axes, rows, "lam", "λ")
        axes.set(title=ALGORITHMS[algo])
    panels[0].set(ylabel=EARLY_RMS)
    figure.legend(handles=panels[0].lines, loc="outside right center")


def q_sigma(**job: Any) -> pd.DataFrame:
    study = torchtd.sweep(
        "q_sigma",
        "torchtd/RandomWalk19-v0",
        policy="uniform",
        sigma=[0, 0.5, 1, "linear:1:0"],
        n_step=3,
        alpha=0.4,
        gamma=1,
        episodes=50,
        evaluations=50,
        keep=["curves"],
        **job,
    )
    parts = []
    for run in study:
        episodes, error = run.full_curves["eval/rms_error"]
        parts.append(means(RMS, error, sigma=str(run.settings.sigma), episode=episodes))
    return pd.concat(parts)


def plot_q_sigma(table: pd.DataFrame, figure: Figure) -> None:
    axes = figure.subplots()
    for sigma, rows in table.groupby("sigma"):
        line(axes, rows, "episode", label=f"σ = {sigma}")
    axes.set(xlabel="episodes", ylabel=RMS)
    axes.legend()


RANDOM_WALK = Experiment(
    "TD(0) and Monte Carlo on the random walk (Example 6.2)",
    10_000,
    random_walk,
    plot_random_walk,
    [
        Expected(0.035, RMS, algo="td0", alpha=0.05, episode=100),
        Expected(0.055, RMS, algo="td0", alpha=0.1, episode=100),
        Expected(0.069, RMS, algo="td0", alpha=0.15, episode=100),
        Expected(0.097, RMS, algo="mc", alpha=0.01, episode=100),
        Expected(0.082, RMS, algo="mc", alpha=0.02, episode=100),
        Expected(0.094, RMS, algo="mc", alpha=0.03, episode=100),
        Expected(0.108, RMS, algo="mc", alpha=0.04, episode=100),
    ],
)
BATCH_UPDATING = Experiment(
    "Batch updating on the random walk (Figure 6.2)",
    500,
    batch_updating,
    plot_batch_updating,
    [Expected(0.037, RMS, algo="td0", episode=100), Expected(0.057, RMS, algo="mc", episode=100)],
)
N_STEP = Experiment(
    "n-step TD on the 19-state random walk (Figure 7.2)",
    500,
    n_step,
    plot_n_step,
    [
        Expected(0.345, EARLY_RMS, n_step=1, alpha=0.8),
        Expected(0.263, EARLY_RMS, n_step=4, alpha=0.4),
        Expected(0.311, EARLY_RMS, n_step=16, alpha=0.15),
    ],
)
TD_LAMBDA = Experiment(
    "λ-returns and traces on the 19-state random walk (Figures 12.3, 12.6 and 12.8)",
    500,
    td_lambda,
    plot_td_lambda,
    [
        Expected(0.262, EARLY_RMS, algo="td_lambda", lam=0.8, alpha=0.3),
        Expected(0.254, EARLY_RMS, algo="true_online_td_lambda", lam=0.8, alpha=0.4),
    ],
)
Q_SIGMA = Experiment(
    "Q(σ) on the 19-state walk (Section 7.6)",
    2000,
    q_sigma,
    plot_q_sigma,
    [
        Expected(value, RMS, sigma=sigma, episode=episode)
        for episode, values in ((10, (0.354, 0.3, 0.259)), (50, (0.0545, 0.0706, 0.1654)))
        for sigma, value in zip(("0", "0.5", "1"), values, strict=True)
    ],
)
