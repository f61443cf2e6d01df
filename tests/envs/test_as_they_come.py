"""Envs as people have them: older signatures, loose values, masks, makers and files."""

import functools
import queue
import random
import threading

import gymnasium as gym
import numpy as np
import pytest
import torch
from example_envs import Hall, Once
from gymnasium.envs.toy_text import FrozenLakeEnv, blackjack
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from gymnasium.wrappers import TransformObservation
from gymnasium.wrappers.vector import DictInfoToList, RecordEpisodeStatistics

import torchtd
from torchtd.envs.resolve import resolve
from torchtd.errors import UsageError

both_paths = pytest.mark.parametrize("model", ["required", "never"])


def learned(env, model="never", **settings):
    """With α = γ = 1, the first row's Q after a few steps."""
    settings = {"n_envs": 1, "steps": 40, "alpha": 1, "gamma": 1, "model": model} | settings
    return torchtd.train("q_learning", env, **settings).q[0, 0].tolist()


@both_paths
@pytest.mark.parametrize(
    ("space", "show", "pay"),
    [
        (Discrete(3), float, -1),
        (MultiDiscrete([3]), lambda x: np.zeros(1) + x, -1),
        (MultiBinary(2), lambda x: np.eye(3)[x, 1:], -1),
        (Box(0, 2, (1,), np.uint8), lambda x: np.array([x]), -1),
        (Box(0, 2, (1,), np.int64), int, -1),
        (Box(0, 2, (2,)), lambda x: [x, 0.0], -1),
        (Discrete(3), lambda x: np.array([x]), np.float32(-1)),
        (Discrete(3), int, np.array([-1.0])),
    ],
)
def test_loose_observations_and_rewards(space, show, pay, model):
    assert learned(lambda: Hall(space, show, pay), model) == [-2]


@pytest.mark.parametrize("model", ["auto", "never"])
@pytest.mark.parametrize(
    ("kwargs", "message"),
    [
        ({"show": lambda x: (x, 0)}, r"\[0, 0\] does not fit the space Discrete\(3\)"),
        ({"show": lambda x: 2 * x}, r"4 is outside the space Discrete\(3\)"),
        ({"show": lambda x: None}, "None does not fit"),
        ({"show": lambda x: [x / 2], "space": Box(0, 2, (1,))}, "needs bins"),
        ({"pay": [1, 2]}, r"\[1, 2\], which is not a number"),
        ({"pay": None}, "not a number"),
        ({"pay": -np.inf}, "must be finite"),
    ],
)
def test_what_cannot_be_taken_is_named(kwargs, message, model):
    with pytest.raises(UsageError, match=message):
        learned(lambda: Hall(**kwargs), model)


class FourValues(Once):
    def step(self, action):
        return 0, 1.0, True, {}


class NoSeed(FourValues):
    def reset(self):
        return 0


class NoInfo(Once):
    def reset(self, seed=None, options=None):
        return 0


class NoOptions(Once):
    def reset(self, seed=None):
        return 0, {}


class LegacySeed(Once):
    def reset(self, *, seed=None, options=None):
        if seed is not None:
            np.random.RandomState(seed)
        return 0, {}


@pytest.mark.parametrize("model", ["auto", "never"])
@pytest.mark.parametrize("env", [FourValues, NoSeed, NoInfo, NoOptions, LegacySeed])
def test_older_ways_to_reset_step_and_seed(env, model):
    assert learned(env, model) == [1]
    assert learned(lambda: gym.wrappers.TimeLimit(env(), 5), model) == [1]
    assert torchtd.collect(env, episodes=2, model=model).reward.tolist() == [1, 1]


def test_a_step_that_is_neither_old_nor_new():
    with pytest.raises(UsageError, match=r"step must return .* not \(0, 1.0, True\)"):
        learned(type("Three", (Once,), {"step": lambda *_: (0, 1.0, True)}))


def test_an_old_time_limit_is_not_a_termination():
    class Timed(Once):
        def step(self, action):
            return 0, 1.0, True, {"TimeLimit.truncated": True}

    assert learned(Timed, gamma=0.5) == [pytest.approx(2)]


@pytest.mark.parametrize("kind", ["sync", "async"])
def test_a_vector_env_gets_seeds_that_it_can_take(kind):
    envs = (SyncVectorEnv if kind == "sync" else gym.vector.AsyncVectorEnv)([LegacySeed])
    assert learned(envs) == [1]
    envs.close()


def picker(space, place, name, given):
    """An env with one step, which pays 1, and a mask in that place."""

    class Pick(Once):
        action_space = space
        if place == "observation":
            observation_space = Dict({name: MultiBinary(len(given))})

        def reset(self, *, seed=None, options=None):
            shown = {name: given} if place == "observation" else 0
            return shown, {name: given} if place == "info" else {}

        def step(self, action):
            return self.reset()[0], 1.0, True, False, {}

    if place in ("method", "attribute"):
        setattr(Pick, name, given if place == "attribute" else lambda self: given)
    return Pick


@both_paths
@pytest.mark.parametrize(
    ("space", "place", "name", "given", "legal"),
    [
        (Discrete(2), "method", "action_masks", np.array([False, True]), [1]),
        (Discrete(3), "attribute", "action_mask", [1, 0, 1], [0, 2]),
        (Discrete(3), "observation", "action_mask", np.array([0, 1, 1], np.int8), [1, 2]),
        (Discrete(3), "info", "action_masks", (0.0, 1.0, 0.0), [1]),
        (Discrete(3), "info", "legal_actions", [0, 1], [0, 1]),
        (Discrete(3), "method", "legal_actions", [0, 1, 1], [1, 2]),
        (Discrete(2), "method", "valid_actions", range(2), [0, 1]),
        (Discrete(3, start=5), "info", "action_mask", {7}, [2]),
        (Discrete(4), "info", "action_mask", np.array([[0, 1], [1, 0]]), [1, 2]),
        (MultiDiscrete([2, 3]), "method", "action_masks", [0, 1, 1, 0, 1], [3, 5]),
        (MultiDiscrete([2, 3]), "info", "action_mask", ([0, 1], [1, 0, 1]), [3, 5]),
        (MultiDiscrete([2, 3]), "info", "legal_actions", [(0, 2), (1, 0)], [2, 3]),
    ],
)
def test_masks_in_their_usual_forms(space, place, name, given, legal, model):
    env = picker(space, place, name, given)
    settings = {"n_envs": 1, "steps": 200, "epsilon": 1, "action_mask": True, "model": model}
    tried = torchtd.train("q_learning", env, **settings).q[0].sum(0)
    assert tried.nonzero().flatten().tolist() == legal


@pytest.mark.parametrize(
    ("space", "name", "given", "message"),
    [
        (Discrete(2), "legal_actions", [0, 1], "two ways"),
        (MultiDiscrete([2, 2]), "action_masks", [1, 0, 0, 1], "two ways"),
        (Discrete(3), "action_mask", [0, 1, 2], "1 where it is legal"),
        (Discrete(2), "action_mask", [0, -np.inf], "1 where it is legal"),
        (Discrete(3), "action_mask", [1], "each of the 3 actions"),
        (Discrete(3), "legal_actions", [3], "outside the space"),
        (Discrete(3), "action_mask", [0, 0, 0], "no legal action"),
    ],
)
def test_masks_that_cannot_be_read_one_way(space, name, given, message):
    with pytest.raises(UsageError, match=message):
        learned(picker(space, "info", name, given), "auto", action_mask=True)


def test_masks_that_disagree():
    env = picker(Discrete(3), "info", "legal_actions", [2])
    env.action_masks = lambda self: [1, 0, 0]
    with pytest.raises(UsageError, match="disagree"):
        resolve(env, action_mask=True)


def makers():
    loop = []
    loop.append(loop)
    odd = {(1, 2): b"x", 3: {4}, "kind": np.ndarray, "lock": threading.Lock()}

    class Factory:
        def __call__(self):
            return Once()

    yield lambda: loop and Once()
    yield lambda kept=odd: Once()
    yield lambda: Once() if odd else unset
    yield functools.partial(lambda pay: Once(), loop)
    yield Factory()
    yield Factory().__call__
    unset = None


def test_any_function_is_a_maker():
    assert [resolve(make, model="never").name for make in makers()] == ["Once"] * 6
    one, other = (resolve(functools.partial(Hall, pay=pay), model="never") for pay in (1, 2))
    assert one.signature != other.signature


@both_paths
def test_a_made_env_is_copied_as_it_is(model):
    env = Hall()
    env.pay = -3
    assert learned(env, model, n_envs=2) == [-6]
    assert not hasattr(env, "x")


def test_a_wrappers_lambda_follows_the_copy():
    base = Hall()
    assert learned(
        TransformObservation(base, lambda _: base.x, Discrete(3)), "never", n_envs=2
    ) == (learned(Hall, "never", n_envs=2))
    assert not hasattr(base, "x")


def test_a_made_env_that_cannot_be_copied_is_refused():
    locked = Hall()
    locked.lock = threading.Lock()
    with pytest.raises(UsageError, match="Pass a function"):
        resolve(locked)


def test_an_env_in_a_file_or_module(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for steps in 2, 3:
        source = f"import torchtd\ndef make(slip=0): return torchtd.MDP.from_map('S{'.' * steps}G')"
        (tmp_path / "own_maps.py").write_text(source)
        assert resolve("own_maps.py:make", {"slip": 0}).mdp.n_states == steps + 2
    assert resolve("own_maps:make").mdp.n_states == 5
    with pytest.raises(UsageError, match="Did you mean make"):
        resolve("own_maps.py:mak")
    (tmp_path / "broken.py").write_text("\n1 / 0\n")
    with pytest.raises(UsageError, match=r"ZeroDivisionError.*\n.*broken.py, line 2"):
        resolve("broken.py:Env")


def test_patched_envs_are_not_taken_for_their_models(monkeypatch):
    assert resolve("Blackjack-v1").source == resolve("FrozenLake-v1").source == "model"
    with monkeypatch.context() as patch:
        patch.setattr(blackjack, "deck", [10])
        assert resolve("Blackjack-v1").source != "model"
    with monkeypatch.context() as patch:
        patch.setattr(blackjack, "draw_card", functools.wraps(blackjack.draw_card)(lambda _: 10))
        assert resolve("Blackjack-v1").source != "model"

    @functools.wraps(FrozenLakeEnv.step)
    def step(self, action):
        return 0, 7.0, True, False, {}

    monkeypatch.setattr(FrozenLakeEnv, "step", step)
    assert max(learned("FrozenLake-v1", "auto")) == 7


@pytest.mark.filterwarnings("ignore:.*HumanRendering")
def test_gymnasiums_own_keywords():
    assert resolve("FrozenLake-v1", {"disable_env_checker": True}).mdp
    assert resolve("Taxi-v3", {"render_mode": "ansi"}).mdp
    env = gym.make("torchtd/DynaMaze-v0", render_mode="rgb_array_list")
    env.reset(seed=0), env.step(0)
    assert len(env.render()) == 2
    assert gym.make("torchtd/WindyGridworld-v0", render_mode="human").render_mode == "human"


@pytest.mark.parametrize("mode", AutoresetMode)
def test_infos_that_come_as_a_list(mode):
    def trained(wrap):
        envs = gym.make_vec("Taxi-v4", 2, "sync", {"autoreset_mode": mode}, max_episode_steps=9)
        return torchtd.train("q_learning", wrap(envs), steps=60, action_mask=True).q

    assert torch.equal(trained(DictInfoToList), trained(lambda envs: envs))


def test_a_last_observation_that_reset_overwrites():
    shown = np.zeros(1, int)

    def make():
        return Hall(MultiDiscrete([3]), lambda x: shown.fill(x) or shown)

    envs = SyncVectorEnv([make], autoreset_mode=AutoresetMode.SAME_STEP)
    assert torchtd.collect(envs, episodes=1).next_state.tolist() == [(1,), (2,)]
    with pytest.raises(UsageError, match="overwrites"):
        resolve(RecordEpisodeStatistics(envs))


class Global(Once):
    def step(self, action):
        drawn = random.random() + np.random.random() + torch.rand(1).item()
        return 0, drawn + self.np_random.random() + self.wide.sample(), True, False, {}

    wide = action_space = Discrete(50)


def test_global_generators_follow_the_seed_and_are_put_back():
    def states():
        return random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()

    runs = []
    for seed in 0, 0, 1:
        random.random(), np.random.seed(len(runs)), torch.rand(1)
        before = states()
        run = torchtd.train("q_learning", Global, n_envs=2, steps=300, seed=seed)
        runs.append((run.q.tolist(), run.greedy_return.tolist()))
        assert states() == before
    assert runs[0] == runs[1] != runs[2]


def test_resolving_leaves_another_threads_draws_alone():
    asked, answered = threading.Event(), queue.SimpleQueue()
    thread = threading.Thread(target=lambda: asked.wait() and answered.put(random.random()))
    thread.start()

    def make():
        asked.set()
        thread.join()
        return Once()

    random.seed(5)
    resolve(make, model="never")
    alone = random.Random(5)
    assert [answered.get(), random.random()] == [alone.random(), alone.random()]


@both_paths
@pytest.mark.parametrize(
    "members",
    [
        {"reset": lambda self, seed, options: (0, {})},
        {"reset": lambda self: 0, "seed": lambda self: None},
        {"step": lambda self, action: (0, 1, True, "won")},
        {"step": lambda self, action: (0, 1, True, False, None)},
        {"__str__": lambda self: self.board},
    ],
)
def test_odd_signatures_and_infos(members, model):
    env = type("Odd", (Once,), members | {"action_masks": lambda self: [1]})
    assert learned(env, model, action_mask=True) == [1]


def test_an_env_that_keeps_its_own_limit_is_told_of_the_new_one():
    class Timed(Once):
        def __init__(self, max_episode_steps=2):
            self.limit = max_episode_steps

        def reset(self):
            self.t = 0
            return 0

        def step(self, action):
            self.t += 1
            return 0, 1.0, False, self.t >= self.limit, {}

    assert resolve(Timed, {"max_episode_steps": 7}).time_limit == 7


class SharedWalk(gym.Env):
    """Five steps right, at a noisy cost of 1 each. Its place is kept in the class."""

    observation_space, action_space, place = Discrete(6), Discrete(2), [0]

    def reset(self, *, seed=None, options=None):
        self.place[0] = 0
        return 0, {}

    def step(self, action):
        self.place[0] = min(5, self.place[0] + action)
        return self.place[0], np.random.uniform(-1.1, -0.9), self.place[0] == 5, False, {}


def test_copies_that_share_their_state_are_stepped_one_at_a_time():
    run = torchtd.train("q_learning", SharedWalk, steps=2000)
    assert run.n_envs == 1 and run.greedy_return[0] == pytest.approx(-5, abs=0.1)
    log = torchtd.collect(SharedWalk, episodes=20)
    assert (log["next_state"] == log["state"] + log["action"]).all()
    with pytest.raises(UsageError, match="share their state"):
        torchtd.train("q_learning", SharedWalk, n_envs=2, steps=10)


def test_a_shared_generator_or_count_is_not_shared_state():
    class Own(SharedWalk):
        generator, steps = np.random.default_rng(0), 0

        def reset(self, *, seed=None, options=None):
            self.place = [int(Own.generator.integers(2))]
            return self.place[0], {}

        def step(self, action):
            Own.steps += 1
            return super().step(action)

    assert not any(resolve(Own, model="never").alone for _ in range(30))
