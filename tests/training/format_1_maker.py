"""Wrote format_1.zip, when run with release 0.1 (2dc332b) on the path. Never write it again.

Each case is there `stopped` part way and `finished` by that release's resume. Beside each folder
is an .npz of what that release's `load` showed of it.
"""

import itertools
import shutil
import signal
import tempfile
from contextlib import suppress
from pathlib import Path
from unittest.mock import patch

import gymnasium
import numpy as np

import torchtd

LAKE, WALK = "FrozenLake-v1", "torchtd/RandomWalk19-v0"
STEPS = {"n_envs": 2, "steps": 400, "evaluations": 4, "curve_points": 8, "snapshots": [30, 390]}
EPISODES = {"n_envs": 3, "episodes": 12, "evaluations": 4, "curve_points": 6, "snapshots": [2, 11]}
GRID = {"algo": ["sarsa", "td0"], "alpha": [0.2, 0.6], "init": 0.5, "env": LAKE}


def wrapped_lake():
    return gymnasium.wrappers.TransformReward(gymnasium.make(LAKE), lambda reward: reward - 0.25)


RUNS = {
    "double": {"algo": "double_q", "env": LAKE, "alpha": "visits:0.7", "epsilon": "visits:0.5"}
    | {"init": 0.5, **STEPS},
    "n_step": {"algo": "n_step_sarsa", "env": LAKE, "n_step": [2, 5], "init": 0.5, **STEPS},
    "monte_carlo": {"algo": "mc_control", "env": "torchtd/WindyGridworld-v0", **STEPS},
    "masked_traces": {"algo": "q_lambda", "env": "Taxi-v4", "action_mask": True, **STEPS},
    "prediction": {"algo": "true_online_td_lambda", "env": WALK, **STEPS},
    "first_visit": {"algo": "mc_first_visit", "env": WALK, "alpha": "visits:1", **EPISODES},
    "keeps_nothing": {"algo": "sarsa", "env": LAKE, "keep": [], "init": 0.5, **EPISODES},
    "stepped": {"algo": "sarsa_lambda", "env": wrapped_lake, "init": 0.5, **EPISODES},
    "stepped_masks": {"algo": "q_learning", "env": "Taxi-v4", "action_mask": True, **STEPS}
    | {"env_kwargs": {"fickle_passenger": True}},
    "stepped_bins": {"algo": "q_learning", "env": "MountainCar-v0", "bins": 4, **STEPS},
}
SWEEPS = {
    "sweep": GRID | EPISODES,
    "sweep_keeps_nothing": GRID | EPISODES | {"keep": []},
    "sweep_stepped": GRID | EPISODES | {"env": wrapped_lake},
}


def code_of(settings):
    """What a resume must be given again."""
    return {name: value for name, value in settings.items() if callable(value)}


def shown(result):
    """All that a run or a study shows through its public names, as arrays."""
    if isinstance(result, torchtd.Study):
        return {f"{n}/{k}": v for n, run in enumerate(result) for k, v in shown(run).items()}
    arrays = {f"snapshots/{at}": tables for at, tables in result.snapshots.items()}
    for name in ("q", "v", "returns", "lengths", "greedy_return"):
        with suppress(torchtd.UsageError):
            arrays[name] = getattr(result, name)
    with suppress(torchtd.UsageError):
        arrays |= {f"curves/{tag}": curve for tag, curve in result.curves.items()}
    scores = result.scores | {name: x for name, x in result.results.items() if x.ndim == 1}
    arrays |= {f"scores/{name}": values for name, values in scores.items()}
    arrays |= {f"means/{tag}": curve.mean for tag, curve in result.mean_curves.items()}
    return {name: np.asarray(each) for name, each in arrays.items()}


def write_archive(archive, runs, sweeps, method, calls):
    """Stop a run in call number calls[0] of `method`, a class and a name. A sweep has calls[1]."""
    original, root = getattr(*method), Path(tempfile.mkdtemp())
    for name, settings in (runs | sweeps).items():
        function, last = (torchtd.train, calls[0]) if name in runs else (torchtd.sweep, calls[1])

        def signalling(trainer, count=itertools.count(1), last=last):  # noqa: B008
            if next(count) == last:
                signal.raise_signal(signal.SIGINT)
            original(trainer)

        stopped, finished = root / name / "stopped", root / name / "finished"
        with patch.object(*method, signalling), suppress(torchtd.Interrupted):
            function(**settings, device="cpu", out=stopped)
        shutil.copytree(stopped, finished)
        function(**code_of(settings), resume=finished)
        for folder in (stopped, finished) if name in runs else (finished,):
            np.savez(folder.with_suffix(".npz"), **shown(torchtd.load(folder)))
    for path in [*root.rglob("events.*"), *root.rglob(".lock")]:
        path.unlink()
    shutil.make_archive(str(archive), "zip", root)


if __name__ == "__main__":
    from torchtd.training.batch import Batch

    archive = Path(__file__).with_name("format_1")
    write_archive(archive, RUNS, SWEEPS, (Batch, "look_at_tables"), (3, 9))
