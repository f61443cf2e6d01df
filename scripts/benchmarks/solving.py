"""Benchmarks of exact answers: `solve` beside QuantEcon, and scoring beside training."""

import time
from collections.abc import Callable
from functools import partial

import gymnasium
import numpy as np
from scipy.sparse import csr_matrix

import torchtd
from benchmarks import rivals
from benchmarks.learning import ENVS
from benchmarks.measure import Bench, Rows, times
from torchtd import MDP

ACCURACY = 1e-12  # of the largest value, which is what `solve` documents


def slippery_map(side: int, **keywords: float) -> MDP:
    floor = ["." * side] * (side - 2)
    rows = ["S".ljust(side, "."), *floor, "G".rjust(side, ".")]
    return MDP.from_map("\n".join(rows), slip=0.2, **keywords)


def scattered(n: int, n_actions: int, k: int, reach: int | None = None) -> MDP:
    """Each action leads to k random states: anywhere, or within `reach` on a ring."""
    rng = np.random.default_rng(0)
    state, action, _ = np.indices((n, n_actions, k)).reshape(3, -1)
    jump = rng.integers(-(reach or n), (reach or n) + 1, len(state))
    chance = rng.dirichlet(np.ones(k), n * n_actions).ravel()
    reward = rng.random(n * n_actions).repeat(k)
    return MDP.from_outcomes(state, action, chance, (state + jump) % n, reward, start=0)


def inventory(capacity: int, most_order: int, most_demand: int) -> MDP:
    """Order at a fixed cost and a price, sell what is asked for, and pay to hold the rest."""
    stock, order, demand = np.indices((capacity + 1, most_order + 1, most_demand + 1))
    stock, order, demand = (each[stock + order <= capacity] for each in (stock, order, demand))
    chances = 0.9 ** np.arange(most_demand + 1)
    sold = np.minimum(stock, demand)
    reward = sold - 0.2 * order - 2.0 * (order > 0) - 0.002 * stock
    chance = chances[demand] / chances.sum()
    return MDP.from_outcomes(stock, order, chance, stock - sold + order, reward, start=0)


def queue(n: int) -> MDP:
    """Customers arrive, and a faster server costs more."""
    length, speed, event = np.indices((n, 4, 3)).reshape(3, -1)
    served = 0.2 + 0.1 * speed
    chance = np.choose(event, [served, 0.65 - served, 0.35])
    cost = length / n + 0.01 * speed**2
    return MDP.from_outcomes(length, speed, chance, (length + event - 1).clip(0, n - 1), -cost)


MODELS: dict[str, tuple[Callable[[], MDP], float]] = {
    "random, 100,000 × 10": (partial(scattered, 100_000, 10, 5), 0.99),
    "slippery map, 300 × 300": (partial(slippery_map, 300), 0.99),
    "inventory, 2,001 × 101": (partial(inventory, 2000, 100, 40), 0.99),
    "ring, 50,000 × 4": (partial(scattered, 50_000, 4, 3, 5), 0.99),
    "queue, 20,000 × 4": (partial(queue, 20_000), 0.999),
}


def solved(mdp: MDP, gamma: float) -> np.ndarray:
    """The values, and the policy too. A fresh copy remembers no answer."""
    solution = torchtd.solve(mdp.fresh(), gamma)
    assert len(solution.policy) == mdp.n_rows
    return solution.v.numpy()


def quantecon_solver(mdp: MDP, gamma: float, epsilon: float) -> Callable[[], np.ndarray]:
    """In its sparse form, built beforehand. One more state stands for the episode's end."""
    from quantecon.markov import DiscreteDP

    n, pairs = mdp.n_states, np.flatnonzero(mdp.legal | ~mdp.legal.any(1, keepdims=True))
    pair = np.arange(mdp.legal.size).repeat(np.diff(mdp.first))
    rewards = np.bincount(pair, mdp.probability * mdp.reward, mdp.legal.size + 1)
    idle = np.append(np.flatnonzero(~mdp.legal), mdp.legal.size)
    entries = np.append(mdp.probability, np.ones(len(idle)))
    to = np.append(np.where(mdp.terminated, n, mdp.next_state), np.full(len(idle), n))
    moves = csr_matrix((entries, (np.append(pair, idle), to)))
    if mdp.terminated.any():
        pairs, n = np.append(pairs, mdp.legal.size), n + 1
    problem = DiscreteDP(rewards[pairs], moves[pairs][:, :n], gamma, *divmod(pairs, mdp.n_actions))
    return lambda: problem.solve("mpi", epsilon=epsilon, max_iter=10**6).v[: mdp.n_states]


def against_quantecon(bench: Bench) -> Rows:
    """`solve` and QuantEcon's modified policy iteration, from a built model, in milliseconds"""
    for name, (make, gamma) in MODELS.items():
        ours = bench.time(partial(solved, mdp := make(), gamma))
        largest = np.abs(ours.result).max()
        # Its answer is within half of epsilon.
        theirs = bench.time(quantecon_solver(mdp, gamma, 2 * ACCURACY * largest))
        yield {
            "model": name,
            "γ": f"{gamma}",
            "torchtd": f"{1000 * ours.seconds:,.0f}",
            "QuantEcon": f"{1000 * theirs.seconds:,.0f}",
            "ratio": times(theirs.seconds / ours.seconds),
            "relative difference": f"{np.abs(ours.result - theirs.result).max() / largest:.0e}",
        }


def average_reward(bench: Bench) -> Rows:
    """`solve` at γ = 1 on the models that never end, beside their usual γ, in seconds"""
    for name, (make, gamma) in MODELS.items():
        if not (mdp := make()).terminated.any():
            discounted, endless = (bench.time(partial(solved, mdp, g)).seconds for g in (gamma, 1))
            yield {"model": name, "discounted": f"{discounted:.2f}", "γ = 1": f"{endless:.2f}"}


def large_maps(bench: Bench) -> Rows:
    """`solve` on slippery maps"""
    for side in (100, 300) if bench.quick else (300, 1000):
        mdp = slippery_map(side)
        for gamma in (0.99, 1):
            timing = bench.time(partial(solved, mdp, gamma), repeats=1)
            yield {
                "map": f"{side:,} × {side:,}",
                "γ": f"{gamma}",
                "seconds": f"{timing.seconds:.2f}",
                "µs a state": f"{1e6 * timing.seconds / side**2:.2f}",
                "peak MB": f"{timing.megabytes:,.0f}",
            }


def final_scores(bench: Bench) -> Rows:
    """Seconds to train 1,024 learners by default, and for all the rest up to the summary"""
    each = np.linspace(0.9, 0.999, 1024)
    cases = {
        "slippery map, 80 × 80": (slippery_map(80), 0.99),
        "Taxi": ("Taxi-v4", 0.99),
        "Taxi, a γ for each learner": ("Taxi-v4", each),
    }
    for name, (env, gamma) in cases.items():
        settings = bench.settings("q_learning", gamma=gamma)
        for steps in (100, None):  # the first warms the kernels
            began = time.perf_counter()
            training = torchtd.train("q_learning", env, steps=steps, **settings).summary[
                "train_seconds"
            ]
        scoring = time.perf_counter() - began - training
        yield {"task": name, "training": f"{training:.2f}", "the rest": f"{scoring:.2f}"}


def small_models(bench: Bench) -> Rows:
    """`solve` at γ = 0.99 from a model in memory, in milliseconds"""
    for name, (env, kwargs) in list(ENVS.items())[:4]:
        core = gymnasium.make(env, **kwargs).unwrapped
        mdp = torchtd.MDP.from_table(core.P, start=core.initial_state_distrib)
        # Solutions are remembered for each MDP object, so every call gets a new one.
        ours = bench.time(lambda mdp=mdp: solved(mdp, 0.99), 200).seconds
        theirs, best = min(
            (bench.time(f, 15).seconds, n) for n, f in rivals.solvers(core.P).items()
        )
        row = {"env": name, "torchtd": f"{1e3 * ours:.2f}", "fastest rival": best}
        yield row | {"its time": f"{1e3 * theirs:.2f}", "ratio": times(theirs / ours)}
