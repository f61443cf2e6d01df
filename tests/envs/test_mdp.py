import copy

import gymnasium as gym
import numpy as np
import pytest
import scipy.sparse
import torch
from gymnasium.utils.env_checker import check_env
from safetensors.numpy import load, save

from torchtd.envs.finite import textbook
from torchtd.envs.finite.mdp import MDP, legal_rows
from torchtd.envs.finite.outcomes import from_flat
from torchtd.envs.resolve import resolve
from torchtd.envs.spaces import Codec
from torchtd.errors import UsageError

textbook.register()
CLIFF = "............\n" * 3 + "SCCCCCCCCCCG\n"


def listed(mdp, state, action):
    pair = state * mdp.n_actions + action
    columns = mdp.probability, mdp.next_state, mdp.reward, mdp.terminated
    return list(zip(*(c[mdp.first[pair] : mdp.first[pair + 1]] for c in columns), strict=True))


def same(one, other):
    a, b = one.to_arrays(), other.to_arrays()
    return a.keys() == b.keys() and all(np.array_equal(a[name], b[name]) for name in a)


def values(mdp, gamma=1.0, choose=lambda q: q.max(axis=1)):
    """Plain value iteration; `choose` turns Q [S, A] into V [S]."""
    pair = np.arange(mdp.legal.size).repeat(np.diff(mdp.first))
    v = np.zeros(mdp.n_states)
    for _ in range(2000):
        target = mdp.reward + gamma * ~mdp.terminated * v[mdp.next_state]
        q = np.bincount(pair, mdp.probability * target, mdp.legal.size).reshape(mdp.legal.shape)
        v = choose(np.where(mdp.legal, q, -np.inf))
    return v


@pytest.mark.parametrize(
    ("env_id", "kwargs"),
    [
        ("Taxi-v4", {}),
        ("Taxi-v4", {"is_rainy": True, "rainy_probability": 0.6}),
        ("FrozenLake-v1", {"success_rate": 1.0, "reward_schedule": (5, -2, -1)}),
        ("FrozenLake-v1", {"desc": ["SFS", "FHG"], "max_episode_steps": 3}),
        ("FrozenLake8x8-v1", {}),
        ("CliffWalking-v1", {"is_slippery": True}),
    ],
)
def test_models_match_gymnasium_step_for_step(env_id, kwargs):
    real, model = gym.make(env_id, **kwargs), resolve(env_id, kwargs).mdp.fresh()
    assert real.reset(seed=3)[0] == model.reset(seed=3)[0]
    for action in np.random.default_rng(0).integers(real.action_space.n, size=1500):
        expected, got = real.step(action), model.step(action)
        assert got[:4] == expected[:4]
        assert np.array_equal(got[4].get("action_mask"), expected[4].get("action_mask"))
        if got[2] or got[3]:
            assert real.reset()[0] == model.reset()[0]


@pytest.mark.parametrize("env_id", [*textbook.ENTRY_POINTS, "Taxi-v4", "Blackjack-v1"])
@pytest.mark.filterwarnings("ignore:.*Not able to test alternative render modes")
def test_models_are_envs_and_survive_saving(env_id):
    mdp = resolve(env_id, {"max_episode_steps": 9}).mdp
    check_env(mdp.fresh(), skip_close_check=True)
    loaded = MDP.from_saved(load(save(mdp.to_arrays())))
    assert same(loaded, mdp)
    assert (loaded.grid, loaded.time_limit) == (mdp.grid, 9)
    assert loaded.observation_space == mdp.observation_space


def test_a_damaged_model_is_refused():
    arrays = resolve("FrozenLake-v1").mdp.to_arrays()
    with pytest.raises(UsageError, match="damaged"):
        MDP.from_saved(arrays | {"next_state": arrays["next_state"] + 1})


@pytest.mark.parametrize("seed", range(5))
def test_every_form_of_arrays_gives_the_same_mdp(seed):
    rng = np.random.default_rng(seed)
    p = rng.random((4, 3, 4)) * (rng.random((4, 3, 4)) < 0.5) + np.eye(4)[:, None]
    p /= p.sum(axis=2, keepdims=True)
    r = rng.normal(size=p.shape)
    table = [
        [[(p[s, a, t], t, r[s, a, t], t == 3) for t in range(4)] for a in range(3)]
        for s in range(3)
    ]
    expected = MDP.from_table([*table, [[(1.0, 3, 0.0, True)]] * 3])
    for form in (
        np.asarray,
        np.ndarray.tolist,
        torch.tensor,
        scipy.sparse.coo_array,
        lambda array: scipy.sparse.csr_matrix(array.reshape(12, 4)),
    ):
        assert same(MDP(form(p), form(r), terminal=[3]), expected)
    by_pair = MDP(p, r[:, :, 0], terminal=np.arange(4) == 3)
    assert {outcome[2] for outcome in listed(by_pair, 1, 2)} == {r[1, 2, 0]}
    assert expected.start.tolist() == [1 / 3, 1 / 3, 1 / 3, 0]


def test_repeated_sparse_entries_add_up():
    halves = scipy.sparse.csr_array(([0.5, 0.5], [0, 0], [0, 2]), shape=(1, 1))
    assert listed(MDP(halves, [[3]]), 0, 0) == [(1, 0, 3, False)]
    assert halves.nnz == 2


def test_outcomes_keep_their_order_and_missing_pairs_are_illegal():
    mdp = MDP.from_outcomes(
        state=[1, 0, 0, 0],
        action=[1, 0, 0, 0],
        probability=[1, 0.75, 0, 0.25],
        next_state=[2, 1, 0, 1],
        reward=[5, 2, 9, 1],
        terminated=[1, 0, 0, 0],
    )
    assert listed(mdp, 0, 0) == [(0.75, 1, 2, False), (0.25, 1, 1, False)]
    assert mdp.legal.tolist() == [[True, False], [False, True], [False, False]]


STAY = np.eye(2)[:, None]


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: MDP([[[1, 0]], [[0.5, 0.4]]], [[0], [0]]), "State 1, action 0.*sum.*0.9"),
        (lambda: MDP([[[1, 0]], [[-0.5, 1.5]]], [[0], [0]]), "State 1, action 0.*-0.5"),
        (lambda: MDP([[[1, 0]], [[np.nan, 1]]], [[0], [0]]), "State 1, action 0.*nan"),
        (lambda: MDP(STAY, [[0], [np.inf]]), "State 1, action 0: a reward"),
        (lambda: MDP(np.ones((3, 2, 2)) / 2, np.zeros((2, 3))), "actions come first"),
        (lambda: MDP(STAY, [0, 0]), "rewards has shape"),
        (lambda: MDP([[[0, 1]], [[0, 0]]], [[0], [0]]), "State 0, action 0 leads to state 1"),
        (lambda: MDP(STAY, [[0], [0]], start=2), "start must be"),
        (lambda: MDP(STAY, [[0], [0]], start=[0.5, 0.6]), "start must be"),
        (lambda: MDP(STAY, [[0], [0]], terminal=[2]), "terminal must"),
        (lambda: MDP(STAY, [[0], [0]], time_limit=0), "time limit"),
        (lambda: MDP([[1], [1, 0]], 0), "rectangular"),
        (lambda: MDP.from_outcomes([0, 0], [0], 1, 0, 0), "one shape"),
        (lambda: MDP.from_outcomes(0, 0, 1, 0.5, 0), "whole number"),
        (lambda: MDP.from_outcomes(0, 0, 1, 10**12, 0), "over the limit"),
        (lambda: MDP.from_table({0: {1: [(1.0, 0, 0)]}}), "State 0, action 1"),
        (lambda: MDP.from_table({}), "one or more outcomes"),
        (lambda: MDP.from_map("\n  S..\n  .x.\n  ..G"), "line 3, column 4: 'x'"),
        (lambda: MDP.from_map("S..\n..\n..G"), "line 2, column 3"),
        (lambda: MDP.from_map("..G"), "no start"),
        (lambda: MDP.from_map("\n"), "no start"),
        (lambda: MDP.from_map("S.G", slip=2), "slip"),
        (lambda: MDP.from_map("missing.txt"), "Cannot read"),
        (lambda: MDP.from_map("S*G", legend={"*": "wall"}), "legend maps"),
        (lambda: MDP([scipy.sparse.eye(2)], [[0], [0]]), "from_action_matrices"),
        (lambda: MDP.from_action_matrices(np.eye(2), [0, 0]), "square matrix for each"),
        (lambda: MDP(STAY, [[-np.inf]] * 2), "Every action"),
    ],
)
def test_mistakes_are_named(build, message):
    with pytest.raises(UsageError, match=message):
        build()


@pytest.mark.parametrize("slippery", [False, True])
def test_a_drawn_cliff_is_gymnasiums(slippery):
    mdp = MDP.from_map(CLIFF, slip=2 / 3 * slippery)
    table = gym.make("CliffWalking-v1", is_slippery=slippery).unwrapped.P
    for state in range(37):
        for action in range(4):
            assert np.allclose(listed(mdp, state, action), table[state][action])
    assert mdp.grid == resolve("CliffWalking-v1").mdp.grid


def test_walls_holes_and_several_starts():
    mdp = MDP.from_map(["S#G", "CHS"], goal_reward=7, hole_reward=-3)
    assert listed(mdp, 0, 1) == [(1, 0, -1, False)]
    assert listed(mdp, 0, 2) == [(0.5, 0, -100, False), (0.5, 5, -100, False)]
    assert listed(mdp, 5, 0) == [(1, 2, 7, True)]
    assert listed(mdp, 5, 3) == [(1, 4, -3, True)]
    assert mdp.start.tolist() == [0.5, 0, 0, 0, 0, 0.5]


@pytest.mark.parametrize(
    "text",
    [
        CLIFF.replace("\n", "\r\n"),
        "\ufeff" + CLIFF,
        "\n" + CLIFF.replace("\n", " \t\n") + "\n \n",
        CLIFF.lower().replace(".", "f").rstrip(),
    ],
)
def test_maps_as_people_save_them(text, tmp_path):
    path = tmp_path / "map.txt"
    path.write_bytes(text.encode())
    assert same(resolve(str(path)).mdp, MDP.from_map(CLIFF))
    assert same(MDP.from_map(text), MDP.from_map(CLIFF))


def test_rendering_shows_the_agent():
    text, image = (MDP.from_map("S.\n#G").fresh(mode) for mode in ("ansi", "rgb_array"))
    for env in text, image:
        env.reset(seed=0)
    before = image.render()
    text.step(1), image.step(1)
    assert text.render() == "S@\n#G\n"
    assert (image.render()[24, 72] == before[24, 24]).all()
    assert (image.render()[24, 24] != before[24, 24]).any()


def test_lake_grid_moves_follow_its_actions():
    mdp = resolve("FrozenLake-v1", {"is_slippery": False}).mdp
    assert mdp.grid.cells == ("S...", ".H.H", "...H", "H..G")
    for action, (down, right) in enumerate(mdp.grid.moves):
        assert listed(mdp, 9, action)[0][1] == 9 + 4 * down + right


def test_textbook_values():
    def solved(name, **how):
        mdp = resolve(f"torchtd/{name}-v0").mdp
        v = values(mdp, **how)
        return v, v @ mdp.start

    def uniform(q):
        return q.mean(axis=1)

    assert np.allclose(solved("RandomWalk", choose=uniform)[0], np.arange(1, 6) / 6)
    assert np.allclose(solved("RandomWalk19", choose=uniform)[0], np.arange(-9, 10) / 10)
    assert solved("WindyGridworld")[1] == -15
    assert solved("NoisyGrid", gamma=0.95)[1] == pytest.approx(0.3627, abs=1e-4)
    assert solved("MaximizationBias")[0].tolist() == [0, -0.1]


def test_maximization_bias_takes_any_action_and_pays_normal_rewards():
    env = gym.make("torchtd/MaximizationBias-v0")
    env.reset(seed=0)
    rewards = []
    for action in list(range(10)) * 400:
        assert env.reset()[1]["action_mask"].tolist() == [1, 1] + [0] * 8
        assert env.step(action)[2] == action % 2
        if action % 2 == 0:
            rewards.append(env.step(action)[1])
    assert np.mean(rewards) == pytest.approx(-0.1, abs=0.07)
    assert np.std(rewards) == pytest.approx(1, abs=0.06)


def test_blackjack_exact_values():
    mdp = resolve("Blackjack-v1").mdp
    assert values(mdp) @ mdp.start == pytest.approx(-0.043113105413, abs=1e-11)
    hit = mdp.observations.decode(mdp.row)[0] < 20
    sticking_on_20 = values(mdp, choose=lambda q: np.where(hit, q[:, 1], q[:, 0]))
    assert sticking_on_20 @ mdp.start == pytest.approx(-0.3501, abs=1e-4)


@pytest.mark.parametrize(("sab", "natural"), [(True, True), (False, True), (False, False)])
@pytest.mark.parametrize("hand", [[1, 10], [1, 5, 5], [10, 8]])
def test_blackjack_pays_as_gymnasium_does(sab, natural, hand):
    """Gymnasium's own step, summed over every sequence of cards that the dealer can draw."""

    class NeedsCard(Exception):
        pass

    class EmptyDeck:
        def choice(self, deck):
            raise NeedsCard

    env = gym.make("Blackjack-v1", sab=sab, natural=natural).unwrapped
    env.np_random = EmptyDeck()

    def expected(dealer):
        total = 0.0
        for card in range(1, 11):
            env.player, env.dealer = hand, [*dealer, card]
            try:
                reward = env.step(0)[1]
            except NeedsCard:
                reward = expected([*dealer, card])
            total += reward * (4 if card == 10 else 1) / 13
        return total

    mdp = resolve("Blackjack-v1", {"sab": sab, "natural": natural}).mdp
    for shown in 1, 7, 10:
        truth = expected([shown])
        states = np.flatnonzero(mdp.row == mdp.observations.encode_one(env._get_obs()))
        outcomes = listed(mdp, states[-1 if len(hand) == 2 else 0], 0)
        assert sum(p * reward for p, _, reward, _ in outcomes) == pytest.approx(truth)


def test_blackjack_deals_only_what_its_model_lists():
    env, mdp = gym.make("Blackjack-v1"), resolve("Blackjack-v1").mdp
    env.reset(seed=0)
    for _ in range(1000):
        row, ended = mdp.observations.encode_one(env.reset()[0]), False
        assert mdp.start[mdp.row == row].sum() > 0
        while not ended:
            observation, reward, ended, *_ = env.step(1)
            before, row = row, mdp.observations.encode_one(observation)
            assert (row, reward, ended) in [outcome[1:] for outcome in listed(mdp, before, 1)]


def test_an_absorbing_state_with_no_reward_is_an_end():
    transitions = np.zeros((4, 2, 4))
    transitions[0, 0, 1] = transitions[0, 1, 2] = transitions[1, :, 1] = transitions[2, :, 2] = 1
    transitions[3, 0, 3] = transitions[3, 1, 0] = 1
    mdp = MDP(transitions, [[1, 1], [0, 0], [0, -1], [0, 0]])
    assert mdp.terminated.tolist() == [1, 0, 1, 1, 0, 0, 0, 0]
    assert mdp.start.tolist() == [1 / 3, 0, 1 / 3, 1 / 3]
    noisy = MDP.from_outcomes([0, 1], 0, 1.0, 1, 0.0, reward_std=[0, 1])
    assert not noisy.terminated.any()
    as_saved = mdp.to_arrays() | {"terminated": np.zeros(8, bool)}
    del as_saved["trapped"]
    assert not MDP.from_saved(as_saved).terminated.any()


@pytest.mark.parametrize("twin", [lambda mdp: mdp, copy.deepcopy, MDP.fresh, MDP.masked])
def test_an_mdp_cannot_be_edited(twin):
    mdp = twin(resolve("Taxi-v4").mdp)
    for name in "reward", "next_state", "first", "start", "legal", "advised":
        with pytest.raises(ValueError, match="read-only"):
            getattr(mdp, name)[0] = 0
    for name in "reward", "time_limit", "n_states":
        with pytest.raises(AttributeError, match="cannot be edited"):
            setattr(mdp, name, 1)


@pytest.mark.parametrize("form", [np.asarray, np.ndarray.tolist, scipy.sparse.csr_matrix])
def test_one_matrix_for_each_action(form):
    rng = np.random.default_rng(0)
    p, r = rng.dirichlet(np.ones(3), (3, 3)), rng.normal(size=(3, 3, 3))
    matrices = [form(each) for each in p]
    for given, meant in (
        ([form(each) for each in r], r.swapaxes(0, 1)),
        (r[0], r[0]),
        (r[0, 0], r[0, 0, :, None].repeat(3, 1)),
    ):
        assert same(MDP.from_action_matrices(matrices, given), MDP(p.swapaxes(0, 1), meant))


def test_minus_infinity_makes_an_action_illegal_whatever_its_probabilities():
    for row in [0, 1], [0, 0], [7, np.nan]:
        mdp = MDP([[[1, 0], [0, 1]], [[0, 1], row]], [[0, 4], [1, -np.inf]])
        assert mdp.legal.tolist() == [[True, True], [True, False]]
        assert np.allclose(values(mdp, gamma=0.5), [5, 2])


@pytest.mark.parametrize(
    ("text", "legend", "plain"),
    [
        ("#####\n#S#G#\n#   #\n#####", {" ": "."}, "#####\n#S#G#\n#...#\n#####"),
        ("\n    S#\n\n     G\n    ", {" ": "."}, "S#\n..\n.G"),
        (" S\n G \n", {" ": "."}, ".S.\n.G."),
        ("S*G", {"*": "#"}, "S#G"),
        ("%P%.\n%   ", {"%": "#", "P": "S", ".": "G", " ": "."}, "#S#G\n#..."),
        ("2, 0, 3\n1, 1, 1", {2: "S", 0: "#", 3: "G", 1: ".", " ": "", ",": ""}, "S#G\n..."),
        (np.array([[2, 0, 3]]), {2: "S", 0: ".", 3: "G"}, "S.G"),
    ],
)
def test_other_legends(text, legend, plain):
    assert same(MDP.from_map(text, legend=legend), MDP.from_map(plain))


def test_the_dyna_maze_and_access_control():
    maze = resolve("torchtd/DynaMaze-v0").mdp
    assert values(maze, gamma=0.95) @ maze.start == pytest.approx(0.95**13)
    queue = resolve("torchtd/AccessControl-v0").mdp
    v = values(queue)
    pair = np.arange(88).repeat(np.diff(queue.first))
    q = np.bincount(pair, queue.probability * (queue.reward + v[queue.next_state]), 88)
    assert queue.legal[:, 1].tolist() == [False] * 4 + [True] * 40
    assert q.reshape(44, 2).max(1) - v == pytest.approx(2.7476, abs=1e-4)


def test_an_end_does_not_lend_its_row_every_action():
    def shown_as(row):
        table = from_flat([0, 1], [1, 0], 1.0, [1, 2], 1.0, [False, True])
        return MDP.assemble(table, 0, row=np.array(row), observations=Codec(gym.spaces.Discrete(2)))

    assert legal_rows(shown_as([0, 1, 0])).tolist() == [[False, True], [True, False]]
