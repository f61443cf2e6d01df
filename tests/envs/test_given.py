"""Policies and starting values in every form, read by their labels."""

import json
import random

import gymnasium
import numpy as np
import pandas as pd
import pytest
import torch
from gymnasium.spaces import Discrete, MultiDiscrete, Text

import torchtd
from torchtd import MDP, UsageError, solve
from torchtd.cli import main
from torchtd.envs.given import read_policy
from torchtd.play import play

# State 1 allows only action 1, and state 2 nothing.
THREE = MDP.from_outcomes([0, 0, 1], [0, 1, 1], 1, [1, 1, 2], [1, 2, 4], [False, False, True])
MAZE = MDP.from_map(["S.", "#G"], time_limit=20)
# In the order in which a dict might have met the states. Right and then down is worth −2.
Q = {1: [-3, -3, -1, -3], 0: [-3, -2, -3, -3], 3: [0, 0, 0, 0], 2: [0, 0, 0, 0]}
WIDE = pd.DataFrame.from_dict(Q, orient="index")


def table_of(policy):
    return read_policy(policy, (THREE.observations, THREE.actions), THREE).by_step[0]


def house():
    """An offer of 10 to 50 comes each day. Wait (0) or sell (1)."""
    offer, sells, following = np.indices((5, 2, 5))
    return MDP.from_outcomes(offer, sells, 0.2, following, 10 * (offer + 1) * sells, sells)


@pytest.mark.parametrize("policy", [None, "uniform"])
def test_uniform_is_over_legal_actions(policy):
    assert table_of(policy)[:2].tolist() == [[0.5, 0.5], [0, 1]]


@pytest.mark.parametrize(
    "policy",
    [
        [0, 1, -1],
        torch.tensor([0, 1, 0], dtype=torch.int8),
        np.array([[1, 0], [0, 1], [0, 0]]),
        torch.tensor([[1.0, 0], [0, 1], [7, np.nan]], requires_grad=True),
        [0, 1].__getitem__,
        {1: 1, 0: 0},
        {"1": "1", "0.0": 0},
        {1: {1: 1.0}, 0: [1, 0]},
        {(1, 1): 1.0, (0, 0): 1.0},
        pd.Series([1, 0], [1, 0]),
        pd.Series([1, 0], [1, 0]).to_frame(),
        pd.DataFrame([[1, None], [0, 1]], [1, 0], [1, 0]),
        pd.DataFrame({"Action": [1, 0], "State": [1, 0]}),
        pd.DataFrame({"state": [0, 0, 1], "action": [1, 0, 1], "probability": [0, 1, 1]}),
    ],
)
def test_every_form_gives_the_same_policy(policy):
    assert table_of(policy)[:2].tolist() == [[1, 0], [0, 1]]


def test_float32_rounding_is_removed():
    mdp = MDP(np.ones((1, 3, 1)), np.ones((1, 3)))
    policy = read_policy(torch.full((1, 3), 1 / 3), (mdp.observations, mdp.actions))
    assert policy.by_step.tolist() == [[[1 / 3] * 3]]


@pytest.mark.parametrize(
    ("policy", "message"),
    [
        ("unifrom", "Did you mean uniform"),
        ("lost.csv", "Cannot read a table from lost.csv"),
        ([0, 1], r"shape \[2\].*\[3\].*\[3, 2\]"),
        ([[1], [0, 1], []], "not a rectangular table"),
        ([0, 2, 0], "action 2 in state 1"),
        ([0.5, 1, 0], "action 0.5 in state 0"),
        ([0, 0, 0], "action 0 in state 1, where it is not legal"),
        ([[1, 0], [0, 0.9], [1, 0]], "state 1 sum to 0.9"),
        ([[1.5, -0.5], [0, 1], [1, 0]], "action 1 in state 0 the probability -0.5"),
        ([[1, 0], [0, np.nan], [1, 0]], "probability nan in state 1"),
        ({0: 0}, "no action for state 1, which it can reach"),
        ({0: 0, 1: 1, 7: 0}, "state 7 is not in the env's space"),
        ({0: "left", 1: 1}, "action 'left' is not in the env's space"),
        (pd.Series([0, 1, 1], [0, 0, 1]), "state 0 sum to 2"),
        (lambda state: 0, "fails for 1: its action, 0, is not legal"),
        (lambda state: [0][state], "fails for 1: IndexError"),
        (lambda state: int(random.random() < 0.9), "different actions for 0"),
    ],
)
def test_mistakes_are_named(policy, message):
    with pytest.raises(UsageError, match=message):
        table_of(policy)


@pytest.mark.parametrize(
    "init",
    [
        Q,
        WIDE,
        WIDE[[2, 0, 3, 1]],
        WIDE.stack(),
        WIDE.stack().to_dict(),
        WIDE.to_dict("index"),
        WIDE.stack().rename_axis(["state", "action"]).reset_index(name="q"),
        {state: torch.tensor(Q[state]) for state in (1, 0)},
    ],
)
def test_every_form_gives_the_same_start(init):
    run = torchtd.train("q_learning", MAZE, init=init, alpha=0, steps=1, n_envs=2)
    assert run.q[1].tolist() == [Q[state] for state in range(4)]


def test_a_run_or_a_solution_is_a_start():
    still = {"alpha": 0, "steps": 1, "n_envs": 2}
    run = torchtd.train("q_learning", MAZE, n_envs=3, steps=50)
    assert torch.equal(
        torchtd.train("sarsa", MAZE, init=run, **still).q[1], run.q[run.best_learner]
    )
    assert torchtd.train("td0", THREE, init=solve(THREE, 1), **still).v[0].tolist() == [6, 4, 0]
    assert torchtd.train("sarsa", THREE, init=solve(THREE, 1), **still).q[0, 0].tolist() == [5, 6]
    assert torchtd.train("td0", THREE, init={1: 7, 0: 3}, **still).v[0].tolist() == [3, 7, 0]
    with pytest.raises(UsageError, match="learns V"):
        torchtd.train("td0", MAZE, init=Q, **still)


def test_start_is_read_by_its_labels():
    assert solve(THREE, 1, start=pd.Series([0.75, 0.25], [1, 0])).start_value == 4.5


@pytest.mark.parametrize("env", ["FrozenLake-v1", "Blackjack-v1", "torchtd/AccessControl-v0"])
def test_an_export_is_read_back(env, tmp_path):
    best = solve(env)
    best.export(path := tmp_path / "policy.csv")
    shuffled = best.policy_table().sample(frac=1, random_state=0)
    shuffled.to_csv(tmp_path / "excel.csv", sep=";", encoding="utf-16")
    for policy in (path, str(path), shuffled, tmp_path / "excel.csv"):
        assert solve(env, policy=policy).start_value == pytest.approx(best.start_value, 1e-12)
    assert len(torchtd.collect(env, path, 2, env_kwargs={"max_episode_steps": 5})) > 1


def test_tables_are_read_from_files_by_the_command(tmp_path, capsys):
    (maze := tmp_path / "maze.txt").write_text("S.\n#G")
    (tmp_path / "policy.json").write_text(json.dumps({1: 2, 0: 1}))
    WIDE.idxmax(axis=1).to_csv(tmp_path / "series.csv")
    for name in ("policy.json", "series.csv"):
        main(["solve", "--env", str(maze), "--gamma", "1", "--policy", str(tmp_path / name)])
        assert "-2.0000000000" in capsys.readouterr().out
    main(["play", str(tmp_path / "series.csv"), "--env", str(maze)])
    assert "finished at step 2" in capsys.readouterr().out
    WIDE.to_csv(tmp_path / "q.csv")
    assert torchtd.train(env=MAZE, init=tmp_path / "q.csv", alpha=0, steps=1).greedy_return[0] == -2


def test_a_table_over_bins_needs_its_bins(tmp_path):
    run = torchtd.train("q_learning", "MountainCar-v0", bins=[4, 3], n_envs=1, steps=2000)
    run.export(path := tmp_path / "policy.csv")
    own, read = (torchtd.collect("MountainCar-v0", p, 2, bins=[4, 3]) for p in (run, path))
    assert own.equals(read)
    with pytest.raises(UsageError, match="over bins"):
        torchtd.collect("MountainCar-v0", path, 2, bins=[3, 4])


def test_actions_with_several_parts():
    class Dials(gymnasium.Env):
        observation_space, action_space = Discrete(2, start=5), MultiDiscrete([2, 3])

        def reset(self, *, seed=None, options=None):
            return 6, {}

        def step(self, action):
            return 5, 10.0 * action[0] + action[1], True, False, {}

    for policy in ({6: (1, 2)}, {6: {(1, 2): 1}}, lambda _: [1, 2], solve(Dials).policy_table()):
        assert solve(Dials, policy=policy).start_value == 12


def test_a_policy_keeps_all_its_steps(tmp_path):
    worth = 0
    for _ in range(4):
        worth = np.maximum(np.arange(10, 60, 10), worth).mean()
    best = solve(mdp := house(), 1, horizon=4)
    best.export(path := tmp_path / "policy.csv")
    for policy in (best, best.policy_table(), path):
        own = solve(mdp, 1, policy=policy)
        assert own.horizon == 4 and own.start_value == pytest.approx(worth)
        assert solve(mdp, 0.5, policy=policy).expected_return == pytest.approx(worth)
    for model in ("auto", "never"):
        log = torchtd.collect(mdp, path, 300, model=model)
        steps = log.groupby("episode").cumcount()
        assert (log.action == best.policies.numpy()[steps, log.state]).all() and steps.max() == 3
    assert all(end.ending == "terminated" for end in play(best, env=mdp, episodes=20))
    with pytest.raises(UsageError, match="for 4 steps, not 5"):
        solve(mdp, 1, horizon=5, policy=best)
    for use in (
        lambda p: torchtd.train("td0", mdp, policy=p),
        lambda p: torchtd.fit(log, policy=p),
    ):
        for policy in (best, path):
            with pytest.raises(UsageError, match="depends on the step"):
                use(policy)


class Words(gymnasium.Env):
    shown = "=1+1", "b\r=1+1", "'=b", "b"
    observation_space, action_space = Text(9, charset="=1+b\r'"), Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.at = 0
        return self.shown[0], {}

    def step(self, action):
        self.at += 1
        return self.shown[self.at], float(action == self.at % 2), self.at == 3, False, {}


def test_exported_text_stays_text(tmp_path):
    solve(Words).export(path := tmp_path / "policy.csv")
    assert pd.read_csv(path).observation.tolist() == ["'=1+1", "b\r=1+1", "''=b"]
    assert solve(Words, 1, policy=path).start_value == 3
    assert torchtd.collect(Words, path, 1, model="never").reward.sum() == 3
    run = torchtd.train("mc", Words, policy=path, model="never", gamma=1, episodes=1, n_envs=1)
    assert run.v.max() == 3


def test_no_export_replaces_a_file(tmp_path, monkeypatch):
    run = torchtd.train("q_learning", MAZE, n_envs=1, steps=50)
    (kept := tmp_path / "kept.gif").write_text("mine")
    for write in (run.export, solve(MAZE).export, lambda path: play(run, gif=path)):
        with pytest.raises(UsageError, match="already exists"):
            write(kept)

    def fail(table, path, **_):
        path.write_text("half")
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(pd.DataFrame, "to_csv", fail)
    with pytest.raises(UsageError, match="No space left"):
        run.export(tmp_path / "policy.csv")
    assert [*tmp_path.iterdir()] == [kept] and kept.read_text() == "mine"


def test_a_logs_model_meets_the_env_by_labels():
    """The log numbers its states and actions in the order in which it shows them."""
    log = torchtd.collect(MAZE, episodes=50).iloc[::-1].drop(columns="episode")
    fit = torchtd.fit(log.assign(episode=range(len(log))), "q_learning", gamma=1)
    assert solve(MAZE, 1, policy=solve(fit)).start_value == -2
    assert solve(fit, policy=solve(MAZE, 1)).start_value == solve(fit).start_value


def test_fit_takes_a_function():
    log = torchtd.collect(MAZE, episodes=50)
    assert torchtd.fit(log, policy=lambda state: 1 + state, gamma=1).summary["start_value"] == -2


@pytest.mark.parametrize(
    "text",
    [
        "My policy\n\nstate,action\n0,1\n1,1\n2,1\n",
        "sep=;\r\nState;Action\r\n0;1\r\n1;1\r\n2;1\r\n",
        "state, action\n0, 1\n1, 1\n\n2, 1\n",
    ],
)
def test_a_policy_as_people_save_it(text, tmp_path):
    (path := tmp_path / "policy.csv").write_bytes(text.encode())
    assert torchtd.solve(torchtd.MDP.from_map("S..G"), 1, policy=path).start_value == -3
