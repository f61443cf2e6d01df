"""Made older_runs.zip with the last torchtd whose simulators had float32 and 32-bit state:

python older_runs_maker.py FOLDER
"""

import shutil
import signal
import sys
from contextlib import suppress
from pathlib import Path

import numpy as np
from gymnasium import spaces

import torchtd
from torchtd.rules import stack, where
from torchtd.training.trainer import Trainer


class Tally(torchtd.Simulator):
    """Its floats are exact in float32, so a resumed run must end as an unbroken one does."""

    observation_space, action_space = spaces.Discrete(3), spaces.Discrete(2)
    state, time_limit = {"cells": [int] * 50, "last": [int] * 2, "level": float}, 17

    def reset(self):
        self.cells, self.last, self.level = 0, 0, 0.5

    def step(self, action):
        cell = self.random.integer(50)
        self.cells += where(stack(range(50)) == cell, 1 + action, 0)
        self.last, self.level = (self.last[1], cell), self.level + 0.25 * action
        return (self.cells * stack(range(50))).sum() / 64 - self.level, False

    def observe(self):
        return self.last[0] % 3


SETTINGS = {"n_envs": 2, "steps": 60, "snapshots": [25], "device": "cpu"}
JOBS = {
    "run": (torchtd.train, {"env": Tally}),
    "sweep": (torchtd.sweep, {"env": Tally, "alpha": [0.1, 0.5]}),
    "built_in": (torchtd.train, {"env": "MountainCar-v0", "bins": 2, "init": 0.5}),
}


def make(folder):
    launch = Trainer.launch

    def signalling(trainer):
        if trainer.total_steps:
            signal.raise_signal(signal.SIGINT)
        launch(trainer)

    for name, (job, own) in JOBS.items():
        Trainer.launch = signalling
        with suppress(KeyboardInterrupt):
            job(out=folder / name, **SETTINGS, **own)
        Trainer.launch = launch
        finished = job(**SETTINGS, **own)
        np.save(folder / name, [run.q for run in getattr(finished, "runs", [finished])])
    for events in folder.rglob("events.*"):
        events.unlink()
    shutil.make_archive(str(folder), "zip", folder)


if __name__ == "__main__":
    make(Path(sys.argv[1]))
