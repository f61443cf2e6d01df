import sys

import gymnasium
import numpy as np
import pytest
import torch
from example_envs import Once
from PIL import Image

import torchtd
from torchtd.cli import main
from torchtd.errors import UsageError
from torchtd.play import play

QUICK = {"n_envs": 1, "steps": 2, "engine": "torch"}


@pytest.fixture(scope="module")
def taxi(tmp_path_factory):
    folder = tmp_path_factory.mktemp("taxi")
    return torchtd.train("q_learning", "Taxi-v4", n_envs=2, steps=300_000, out=folder)


def test_the_gif_is_gymnasiums_taxi_delivering(taxi, tmp_path, capsys):
    main(["play", str(taxi.folder), "--gif", str(tmp_path / "taxi.gif"), "--seed", "3"])
    env = gymnasium.make("Taxi-v4", render_mode="rgb_array")
    state, _ = env.reset(seed=3)
    first, steps, ended = env.render().astype(int), 0, False
    best = torchtd.solve("Taxi-v4", gamma=0.99).q.argmax(1)
    while not ended:
        state, _, ended, *_ = env.step(int(best[state]))
        steps += 1
    assert f"finished at step {steps}, with a return of {21 - steps}." in capsys.readouterr().out
    with Image.open(tmp_path / "taxi.gif") as gif:
        assert gif.n_frames == steps + 1
        assert np.abs(np.asarray(gif.convert("RGB")) - first).mean() < 4


def test_the_terminal_shows_each_step_and_seeds_repeat(taxi, capsys):
    ends = play(taxi, episodes=3, seed=1)
    assert capsys.readouterr().out.count("+---------+") == 2 * sum(end.steps + 1 for end in ends)
    assert ends == play(taxi, episodes=3, seed=1) != play(taxi, episodes=3, seed=2)


def test_a_saved_map_plays_from_its_model_and_loops_are_stopped(tmp_path):
    settings = QUICK | {"n_envs": 2, "first_learner": 5}
    torchtd.train("sarsa", torchtd.MDP.from_map("S.G"), out=tmp_path, **settings)
    run = torchtd.load(tmp_path)
    run.q[0], run.q[1] = torch.eye(4)[0], torch.eye(4)[1]
    assert play(run, learner=0)[0].ending == "loops"
    assert play(run, learner=1, gif=tmp_path / "a.gif")[0][1:] == (2, 2, 1, -2, "terminated")


def test_an_endless_random_episode_is_cut_short():
    run = torchtd.train("sarsa", "CliffWalkingSlippery-v1", **QUICK)
    run.q[:] = torch.eye(4)[3]  # left
    assert [(end.steps, end.ending) for end in play(run, max_steps=40)] == [(40, "cut short")]


def test_prediction_plays_its_policy():
    run = torchtd.train("td0", "torchtd/RandomWalk-v0", policy=[1] * 5, **QUICK)
    assert {(end.steps, end.episode_return) for end in play(run, episodes=5)} == {(3, 1)}


def test_masks_are_obeyed():
    run = torchtd.train("sarsa", "Taxi-v4", model="never", action_mask=True, **QUICK)
    run.q[:] = torch.eye(6)[5]  # an illegal drop-off costs 10
    assert play(run, max_steps=5)[0].episode_return == -5


def test_a_module_is_imported_only_when_named_again(tmp_path, monkeypatch):
    (tmp_path / "own_corridor.py").write_text(
        "import gymnasium, torchtd\n"
        "gymnasium.register('OwnCorridor-v0', lambda **_: torchtd.MDP.from_map('SG'))\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    name = "own_corridor:OwnCorridor-v0"
    run = torchtd.train("sarsa", name, **QUICK | {"steps": 100})
    del sys.modules["own_corridor"], gymnasium.registry["OwnCorridor-v0"]
    with pytest.raises(torchtd.UsageError, match="never loads"):
        play(run)
    assert "own_corridor" not in sys.modules
    assert play(run, env=name)[0].ending == "terminated"


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"learner": 2}, "learner"),
        ({"episodes": 0}, "episodes"),
        ({"seed": -1}, "seed"),
        ({"gif": "settings.json"}, "must end in .gif"),
        ({"env": "FrozenLake-v1"}, "trained on"),
    ],
)
def test_bad_input(taxi, given, message):
    with pytest.raises(torchtd.UsageError, match=message):
        play(taxi, **given)


def test_a_fixed_policy_whose_action_is_masked_takes_a_legal_one():
    class Masked(Once):
        action_space = gymnasium.spaces.Discrete(2)

        def action_masks(self):
            return [False, True]

    run = torchtd.train("td0", Masked, policy=[0], action_mask=True, model="never", **QUICK)
    assert play(run, env=Masked)[0].action == 1


class Painted(Once):
    """It renders in the older way, and its constructor takes no render_mode."""

    metadata = {"render.modes": ["rgb_array"]}

    def __init__(self, shade=0):
        self.shade = shade

    def render(self, mode="human"):
        return np.full((2, 2, 3), self.shade) if mode == "rgb_array" and self.shade else None


@pytest.mark.filterwarnings("ignore:.*render_modes")
@pytest.mark.parametrize("shade", [1.0, 255.0, 255])
def test_older_renderers_and_any_pixels_make_a_gif(shade, tmp_path, monkeypatch):
    spec = gymnasium.envs.registration.EnvSpec("Painted-v0", Painted)
    monkeypatch.setitem(gymnasium.registry, spec.id, spec)
    run = torchtd.train("q_learning", spec.id, env_kwargs={"shade": shade}, **QUICK)
    for env in None, Painted(shade):
        play(run, env=env, gif=tmp_path / "a.gif")
        with Image.open(tmp_path / "a.gif") as gif:
            assert np.asarray(gif.convert("RGB")).min() == 255
        (tmp_path / "a.gif").unlink()
    with pytest.raises(UsageError, match="must return pixels, not None"):
        play(run, env=Painted(), gif=tmp_path / "a.gif")
