"""A rule that changes the reward equals the plain rule on an MDP that pays the changed reward."""

import numpy as np
import pytest
import torch
from support import assert_same_learning, same_bits, stop_after

import torchtd
from torchtd import rules
from torchtd.algorithms.catalog import ALGORITHMS
from torchtd.envs.resolve import env_of
from torchtd.rules import Algorithm, Number, Records, Setting, Table, clip, row_max, sqrt
from torchtd.training.plan import make_plan, settings_from
from torchtd.training.trainer import Trainer

GAMMA, PHI = 0.9, np.array([0.3, -1.0, 2.0, 0.7])
USUAL = {"gamma": GAMMA, "n_envs": 2, "steps": 700, "dtype": "float64", "evaluations": 1}


def mdp(change=lambda state, reward, successor, ends: reward, ending=0.15):
    """Each pair has two successors, and three rewards for each."""
    rng = np.random.default_rng(0)
    state, action, branch, _ = np.indices((4, 2, 2, 3)).reshape(4, -1)
    successor, ends = (state + action + 2 * branch) % 4, np.repeat(rng.random(16) < ending, 3)
    reward = change(state, np.sort(rng.normal(0, 2, (16, 3))).ravel(), successor, ends)
    return torchtd.MDP.from_outcomes(
        state, action, 1 / 6, successor, reward, ends, start=0, time_limit=9 if ending else 300
    )


def shaped(state, reward, successor, ends):
    return reward.clip(-1, 1) + reward / 8 + GAMMA * ~ends * PHI[successor] - PHI[state]


class Plain(Algorithm):
    phi = PHI

    def reward(self, q, t):
        return t.reward

    def target(self, q, t):
        later = q[t.next_state] if self.predicts else q[t.next_state, t.next_action]
        return self.reward(q, t) + t.discount * later


class Shaped(Plain):
    def reward(self, q, t):
        shaping = t.discount * self.phi[t.next_state] - self.phi[t.state]
        return clip(t.reward, -1, 1) + t.reward / 8 + shaping


def half(q, t):
    return 0.5


OFF_POLICY = {"policy": np.tile([0.6, 0.4], (4, 1)), "behavior": "uniform"}
FORWARD = ("NStep", "LambdaReturn", "MonteCarlo")
CASES = [
    *((name, {}, {}) for name in (*FORWARD, "FirstVisit", "OneStep")),
    *((name, {}, {}) for name in ("Traces", "WatkinsTraces", "DutchTraces")),
    *((name, {"weight": half}, {}) for name in (*FORWARD, "Traces")),
    *((name, {"predicts": True}, OFF_POLICY) for name in FORWARD),
    *((name, {}, {}) for name in ("Dyna", "PrioritizedSweeping")),
    *(("DynaPlus", {}, {"kappa": 0.2, "world_model": model}) for model in ("counts", "last")),
    ("NStep", {}, {"n_step": 1000}),
]


@pytest.mark.parametrize(("credit", "declared", "given"), CASES)
def test_a_changed_reward_equals_a_changed_mdp(credit, declared, given):
    ending = 0 if "n_step" in given else 0.15  # long episodes have a path of their own
    # Random first values leave no ties for rounding to break.
    init = np.random.default_rng(1).random(4 if declared.get("predicts") else (4, 2))
    runs = [
        torchtd.train(
            rule(credit=getattr(rules, credit), **declared), env, init=init, **USUAL, **given
        )
        for rule, env in ((Shaped, mdp(ending=ending)), (Plain, mdp(shaped, ending)))
    ]
    torch.testing.assert_close(runs[0].q, runs[1].q, rtol=0, atol=1e-9)


class Hopeful(Plain):
    def reward(self, q, t):
        bonus = 1 / sqrt(q.visits[t.state, t.action])
        return t.reward + bonus + t.random.uniform() + t.next_action + self.age


class Rewritten(Plain):
    """It changes the step before the credit sees it, which leaves no room for doubt."""

    def learn(self, q, t):
        super().learn(q, t.but(reward=Hopeful.reward(self, q, t)))


@pytest.mark.parametrize("declared", [{}, {"weight": half}])
@pytest.mark.parametrize("credit", [rules.NStep, rules.LambdaReturn])
def test_a_bonus_and_noise_are_those_of_the_step_itself(credit, declared):
    ours, theirs = (
        torchtd.train(rule(credit=credit, **declared), mdp(), epsilon=1, **USUAL)
        for rule in (Hopeful, Rewritten)
    )
    torch.testing.assert_close(ours.q, theirs.q, rtol=0, atol=1e-9)


def test_a_count_bonus_is_finite_for_an_untried_action():
    assert torchtd.train(Hopeful(credit=rules.DynaPlus), mdp(), **USUAL).q.isfinite().all()


def test_a_target_network_is_bootstrapped_from_and_is_no_reward():
    class Frozen(Algorithm):
        credit, frozen = rules.NStep, Table()

        def target(self, q, t):
            return clip(t.reward, -1, 1) + t.discount * row_max(self.frozen, t.next_state)

        def learn(self, q, t):
            super().learn(q, t)
            self.frozen[t.state] = q[t.state]

    loop = torchtd.MDP(np.ones((1, 1, 1)), [[5.0]])
    run = torchtd.train(Frozen, loop, alpha=0.5, **USUAL)
    torch.testing.assert_close(run.q, torch.full_like(run.q, 1 / (1 - GAMMA)))


@pytest.mark.parametrize("name", ALGORITHMS)
def test_built_in_targets_are_seen_to_leave_the_reward_alone(name):
    settings = settings_from({"algo": name, "env": mdp(), "n_envs": 1})
    assert "own_reward" not in make_plan(settings, env_of(settings)).needs.reads


@pytest.mark.parametrize("credit", [rules.NStep, rules.Dyna])
def test_a_checkpoint_without_own_rewards_resumes(credit, tmp_path, monkeypatch):
    rule, state = Shaped(credit=credit), Trainer.state
    settings = USUAL | {"init": 0.1, "steps": 20 if credit is rules.NStep else 2, "snapshots": [1]}

    def as_older(trainer):
        kept = {k: v for k, v in state(trainer).items() if not k.endswith(("gaps", "own_rewards"))}
        assert len(kept) < len(state(trainer))
        return kept

    with stop_after(monkeypatch, 1), monkeypatch.context() as patch:
        patch.setattr(Trainer, "state", as_older)
        with pytest.raises(torchtd.Interrupted):
            torchtd.train(rule, mdp(), **settings, out=tmp_path)
    resumed = torchtd.train(rule, resume=tmp_path)
    assert_same_learning(resumed, torchtd.train(rule, mdp(), **settings))


class Counting(Plain):
    number, table = Number(2**31 - 4, whole=True), Table(2**31 - 4, whole=True)
    records = Records("state", count=int)
    place = Setting("number", choices=("number", "entry", "row", "field"))
    add = Setting(1, form="constant", low=-1)

    def learn(self, q, t):
        super().learn(q, t)
        add = int(self.add) if self.add % 1 == 0 else self.add
        if self.place == "number":
            self.number += add
        elif self.place == "entry":
            self.table[t.state, t.action] += add
        elif self.place == "row":
            self.table[t.state] += add
        else:
            self.records[0].count += add * (2**26 if add == 1 else 1)


@pytest.mark.parametrize("place", Counting.place.choices)
def test_a_whole_number_neither_wraps_nor_is_rounded(place):
    few = {"env": mdp(), "place": place, "n_envs": 1, "steps": 40, "engine": "torch"}
    for add in (1, 0.5) if place == "field" else (1, -0.5):
        with pytest.raises(torchtd.UsageError, match="not a 32-bit integer"):
            torchtd.train(Counting, add=add, dtype="float64", **few)
    run = torchtd.train(Counting, add=-1, **few)
    assert same_bits(run.tables["number"], torch.tensor([2**31 - 4 - 40 * (place == "number")]))


@pytest.mark.parametrize("kind", [Number, Table])
@pytest.mark.parametrize("initial", [0.5, 2**31])
def test_a_whole_number_starts_whole(kind, initial):
    with pytest.raises(torchtd.UsageError, match="whole number"):
        kind(initial, whole=True)


@pytest.mark.parametrize("count", [10**9, 10**12, np.inf, [5, 10**9]])
def test_an_impossible_amount_of_planning_is_refused(count):
    with pytest.raises(torchtd.UsageError, match="from 0 to 10,000,000"):
        torchtd.train("dyna_q", mdp(), n_envs=2, planning_steps=count)


def test_a_whole_setting_of_ones_own_is_not_clipped():
    class Own(Plain):
        period = Setting(1, whole=True)

    with pytest.raises(torchtd.UsageError, match="32-bit"):
        torchtd.train(Own, mdp(), period=2**31)
