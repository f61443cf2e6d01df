"""Small problems and comparisons that several test files share."""

import itertools
import signal
from contextlib import contextmanager

import numpy as np
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import torchtd
from torchtd.algorithms.catalog import ALGORITHMS
from torchtd.training.trainer import Trainer


def random_mdp(seed=0, states=7, actions=3, outcomes=3, time_limit=11, noisy=False):
    """Ragged outcomes, illegal actions, terminations and an uneven start."""
    rng = np.random.default_rng(seed)
    rows = []
    for state in range(states):
        for action in range(actions):
            if action == state % actions or rng.random() < 0.8:
                for chance in rng.dirichlet(np.ones(rng.integers(1, outcomes + 1))):
                    successor, ends = rng.integers(states), rng.random() < 0.1
                    rows.append((state, action, chance, successor, rng.normal(), ends))
    return torchtd.MDP.from_outcomes(
        *map(np.array, zip(*rows, strict=True)),
        reward_std=0.5 if noisy else None,
        start=rng.dirichlet(np.ones(states)),
        time_limit=time_limit,
    )


# Between them, these reach every operation of the vocabulary.
CASES = {name: (name, {}, {}) for name in ALGORITHMS} | {
    "softmax": ("expected_sarsa", {"temperature": "exp:2:0.1", "alpha": "linear:0.5:0.1:0.5"}, {}),
    "visits": ("double_q", {"alpha": "visits:0.8", "epsilon": "visits:0.5"}, {"noisy": True}),
    "visits-float32": ("q_lambda", {"alpha": "visits:0.7", "dtype": "float32"}, {"noisy": True}),
    "searched": ("sarsa", {"init": 0.5}, {"outcomes": 40, "states": 30}),
    "wide": ("q_learning", {"dtype": "float64"}, {"actions": 13, "outcomes": 1}),
}


def train_case(case, **settings):
    algo, own, model = CASES[case]
    return torchtd.train(algo, random_mdp(**model), **own, **settings)


def same_bits(a, b):
    a, b = a.cpu(), b.cpu()
    return a.shape == b.shape and bool(((a == b) | ((a != a) & (b != b))).all())


def assert_same_learning(run, other, rows=slice(None), but=()):
    """`run` has every result that `other` has and no more, equal to those of `other`'s `rows`.

    `but` holds the beginnings of names that are meant to differ. Scores may differ in rounding,
    since they are summed in an order that depends on the device and the batch.
    """
    if run.settings.evaluations != other.settings.evaluations:  # as it does by default with `out`
        but = (*but, "curves/eval/")
    if run.settings.curve_points != other.settings.curve_points:
        but = (*but, "curves/", "final_online_")
    ours, theirs = (
        {
            name: each
            for name, each in (r.scores | r.results).items()
            if not name.startswith((*but,))
        }
        for r in (run, other)
    )
    assert ours.keys() == theirs.keys()
    for name, result in ours.items():
        if name in run.record.scores("table", "chances", "task") or name.startswith("curves/eval/"):
            torch.testing.assert_close(result, theirs[name][rows], equal_nan=True, msg=name)
        else:
            assert same_bits(result, theirs[name][rows]), name
    assert "q" not in ours or run.q.abs().sum() > 0


@contextmanager
def stop_after(monkeypatch, launches, number=signal.SIGINT):
    """Send this process a signal in the middle of that launch."""
    launch, count = Trainer.launch, itertools.count(1)

    def signalling(batch):
        if next(count) == launches:
            signal.raise_signal(number)
        launch(batch)

    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "launch", signalling)
        yield


def scalars(folder):
    """As TensorBoard reads them: {tag: [(step, value), ...]}."""
    events = EventAccumulator(str(folder), purge_orphaned_data=False).Reload()
    return {
        tag: [(e.step, e.value) for e in events.Scalars(tag)] for tag in events.Tags()["scalars"]
    }
