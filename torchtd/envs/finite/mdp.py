"""A finite Markov decision process: arrays for the engines and solvers, and a Gymnasium env."""

import copy
import json
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from numbers import Real
from typing import Any, Self

import gymnasium
import numpy as np
from gymnasium.spaces import Discrete

from torchtd.checks import whole
from torchtd.envs.finite import grids, outcomes, timelines
from torchtd.envs.finite.grids import Grid
from torchtd.envs.finite.outcomes import Outcomes, numbers
from torchtd.envs.finite.starts import checked_start, observed_start
from torchtd.envs.gym.masks import mask_shape
from torchtd.envs.spaces import Codec
from torchtd.errors import UsageError

_PER_OUTCOME = (*Outcomes._fields[3:], "trapped")
_ARRAYS = ("first", *_PER_OUTCOME, "start", "advised", "row")


class MDP(gymnasium.Env):
    """A finite MDP, which trains at full speed, solves exactly, and is a Gymnasium env.

    It cannot be edited. Pair `state * n_actions + action` owns outcomes `first[pair]` up to
    `first[pair + 1]`.

    Args:
        transitions: Probabilities [state, action, next_state], or a sparse matrix with a row for
            each `state * n_actions + action`. An action that has none is illegal.
        rewards: [state, action], or shaped like `transitions`. -inf makes an action illegal.
        start: A state, or one probability for each. By default, any that is not an end.
        terminal: The states that end an episode when entered. So does a trap, a state that can
            only stay where it is for no reward, except where reward per step is measured.
        time_limit: The steps after which an episode is truncated.
    """

    n_states: int
    n_actions: int
    first: np.ndarray  # int64 [S * A + 1]
    probability: np.ndarray  # float64 [O]
    next_state: np.ndarray  # int32 [O]
    reward: np.ndarray  # float64 [O], the mean
    terminated: np.ndarray  # bool [O]
    trapped: np.ndarray | None  # bool [O]: terminated only because it enters a trap
    reward_std: np.ndarray | None  # float64 [O], of normal noise
    start: np.ndarray  # float64 [S]
    legal: np.ndarray  # bool [S, A]: the pair has outcomes
    restricted: bool  # whether some state allows some actions and not others
    advised: np.ndarray | None  # bool [S, A]: Gymnasium's advisory mask
    row: np.ndarray | None  # int32 [S]: the table row each state shows, where states are hidden
    n_rows: int
    time_limit: int | None
    grid: Grid | None
    observations: Codec
    actions: Codec
    # Where the model differs by learner or by step. The arrays above are then the first one's.
    timelines: tuple[timelines.Timeline, ...] | None

    def __init__(
        self,
        transitions: Any,
        rewards: Any,
        *,
        start: Any = None,
        terminal: Any = (),
        time_limit: int | None = None,
    ) -> None:
        table = outcomes.from_matrices(transitions, rewards, terminal)
        self._adopt(table, start, time_limit, trapped=outcomes.into_traps(table))

    @classmethod
    def from_action_matrices(cls, transitions: Any, rewards: Any, **rest: Any) -> Self:
        """From one matrix for each action, as pymdptoolbox has them.

        Args:
            transitions: For each action, [state, next_state], dense or sparse.
            rewards: [state], [state, action], or one matrix for each action.
            **rest: `start`, `terminal` and `time_limit`, as for `MDP`.
        """
        stacked = outcomes.by_state(transitions, "transitions")
        listed = not hasattr(rewards, "tocsr") and np.iterable(rewards)
        if listed and any(np.ndim(each) == 2 for each in rewards):
            rewards = outcomes.by_state(rewards, "rewards")
        elif listed and np.ndim(rewards) == 1:
            n_actions = stacked.shape[0] // stacked.shape[1]
            rewards = numbers(rewards, "rewards")[:, None].repeat(n_actions, 1)
        return cls(stacked, rewards, **rest)

    @staticmethod
    def from_env(env: Any, env_kwargs: Mapping[str, Any] | None = None, **options: Any) -> "MDP":
        """The exact model of an env, however long it takes to extract.

        Args:
            env: Anything that `train` takes as an env.
            env_kwargs: Its keywords.
            **options: `action_mask`, `bins`, `start`, `trust_model` and `progress`, as for `train`.

        Raises:
            UsageError: With the reason, if it has no finite model.
        """
        from torchtd.envs.resolve import resolve

        found = resolve(env, env_kwargs, model="required", **options)
        if found.mdp is None:
            raise UsageError(f"{found.name} has no finite model, because {found.reason}.")
        return found.mdp

    @classmethod
    def random(
        cls,
        n_states: int,
        n_actions: int,
        *,
        branching: int = 2,
        termination: float = 0.0,
        time_limit: int | None = None,
        seed: int = 0,
    ) -> Self:
        """A random MDP. Each action's reward is drawn from N(0, 1), and episodes start anywhere.

        Args:
            n_states: How many states it has.
            n_actions: How many actions each has.
            branching: How many distinct successors an action has. They and their chances are
                drawn uniformly.
            termination: The chance that any step ends the episode.
            time_limit: The steps after which an episode is truncated.
            seed: Selects the MDP.
        """
        table = outcomes.at_random(n_states, n_actions, branching, termination, seed)
        return cls.assemble(table, None, time_limit)

    @staticmethod
    def per_learner(mdps: Sequence["MDP"]) -> "MDP":
        """An env in which learner i has `mdps[i % len(mdps)]`, and is scored against it.

        They must have the same states, legal actions and time limit.
        """
        return timelines.joined([line for mdp in mdps for line in timelines.lines_of(mdp)])

    def changing_to(self, other: "MDP", at: int) -> "MDP":
        """An env that is this MDP for a learner's first `at` steps, and `other` from then on.

        The two must have the same states, legal actions and time limit. An episode that is under
        way goes on from its state.
        """
        return timelines.spliced(self, other, whole("at", at, 1))

    def at(self, learner: int = 0, step: int = 0) -> "MDP":
        """The plain MDP that a learner is in when it has taken `step` steps."""
        if self.timelines is None:
            return self
        line = self.timelines[learner % len(self.timelines)]
        return next(mdp for begins, mdp in reversed(line) if begins <= step)

    def in_force(self, learners: np.ndarray, steps: Any) -> list[tuple["MDP", Any]]:
        """Each MDP that `learners` [n] are in at `steps`, with an index of those among the n."""
        if self.timelines is None:
            return [(self, slice(None))]
        places: dict[MDP, list[int]] = {}
        for place, (learner, step) in enumerate(np.broadcast(learners, steps)):
            places.setdefault(self.at(int(learner), step), []).append(place)
        return [(mdp, np.array(own)) for mdp, own in places.items()]

    @property
    def changes(self) -> tuple[int, ...]:
        """The steps at which some learner's MDP changes."""
        return tuple(sorted({step for line in self.timelines or () for step, _ in line[1:]}))

    @property
    def n_models(self) -> int:
        """How many plain MDPs this one is made of."""
        return len(timelines.members(timelines.lines_of(self)))

    @classmethod
    def from_outcomes(
        cls,
        state: Any,
        action: Any,
        probability: Any,
        next_state: Any,
        reward: Any,
        terminated: Any = False,
        *,
        reward_std: Any = None,
        n_states: int | None = None,
        n_actions: int | None = None,
        start: Any = None,
        time_limit: int | None = None,
    ) -> Self:
        """From arrays with one entry for each outcome. A pair that has none is illegal."""
        columns = state, action, probability, next_state, reward, terminated, reward_std
        return cls.assemble(outcomes.from_flat(*columns, n_states, n_actions), start, time_limit)

    @classmethod
    def from_table(cls, table: Any, *, start: Any = None, time_limit: int | None = None) -> Self:
        """From `table[state][action] = [(probability, next_state, reward, terminated), ...]`."""
        return cls.assemble(outcomes.from_table(table), start, time_limit)

    @classmethod
    def from_map(
        cls,
        source: grids.MapSource,
        *,
        legend: Mapping[str, str] | None = None,
        slip: float = 0.0,
        step_reward: float = -1.0,
        goal_reward: float | None = None,
        hole_reward: float = -100.0,
        cliff_reward: float = -100.0,
        time_limit: int | None = None,
    ) -> Self:
        """From a text map, or its file: S start, G goal, . or F floor, # wall, H hole, C cliff.

        The actions are up, right, down and left; with chance `slip` a move veers to one side.
        Goals and holes end the episode, and a cliff leads back to a start. A move pays the reward
        of the cell it reaches, and a goal's is `step_reward` unless given. `legend` says which cell
        any other character stands for, and one that it maps to "" is dropped.
        """
        grid = grids.read_map(source, legend)
        goal_reward = step_reward if goal_reward is None else goal_reward
        pay = [step_reward, step_reward, goal_reward, hole_reward, cliff_reward]
        rewards = dict(zip("S.GHC", numbers(pay, "A map's rewards"), strict=True))
        moves = grids.map_outcomes(grid, slip, rewards)
        return cls.assemble(moves, grids.start_of(grid), time_limit, grid=grid)

    @classmethod
    def assemble(
        cls, table: Outcomes, start: Any, time_limit: int | None = None, **rest: Any
    ) -> Self:
        """From checked outcomes; `rest` may give grid, advised, row, the codecs and trapped."""
        mdp = cls.__new__(cls)
        if "trapped" not in rest:
            rest["trapped"] = outcomes.into_traps(table)
        mdp._adopt(table, start, time_limit, **rest)
        return mdp

    def _adopt(
        self,
        table: Outcomes,
        start: Any,
        time_limit: int | None,
        grid: Grid | None = None,
        advised: np.ndarray | None = None,
        row: np.ndarray | None = None,
        observations: Codec | None = None,
        actions: Codec | None = None,
        trapped: np.ndarray | None = None,
    ) -> None:
        if trapped is not None:  # nothing more can be earned, so learners need not wait there
            table = table._replace(terminated=table.terminated | trapped)
        vars(self).update(table._asdict(), trapped=trapped)
        self.grid, self.advised, self.row, self.timelines = grid, advised, row, None
        self.time_limit = checked_limit(time_limit)
        self.observations = observations or Codec(Discrete(self.n_states))
        self.actions = actions or Codec(Discrete(self.n_actions))
        self.observation_space, self.action_space = self.observations.space, self.actions.space
        self.n_rows = self.observations.size
        self.metadata = dict(grids.METADATA) if grid else {"render_modes": []}

        self.legal = np.diff(self.first).reshape(self.n_states, self.n_actions) > 0
        can_act = np.count_nonzero(self.legal, axis=1) > 0
        self.restricted = not self.legal[can_act].all()
        stranded = ~(can_act[self.next_state] | self.terminated)
        if stranded.any():
            outcome = stranded.argmax()
            state, action = divmod(
                np.searchsorted(self.first, outcome, "right") - 1, self.n_actions
            )
            raise UsageError(
                f"State {state}, action {action} leads to state {self.next_state[outcome]}, which "
                "has no legal action. Give that state an action, or make it terminal."
            )
        self.start = checked_start(self.unfinished() if start is None else start, can_act)
        self._state: int | None = None
        self._elapsed = self._steps = 0  # in this episode, and in all
        self.__setstate__({})

    def __setattr__(self, name: str, value: Any) -> None:
        # Solvers and engines keep what they work out from a model, and trust its indices.
        if name in MDP.__annotations__ and name in self.__dict__:
            raise AttributeError(
                f"An MDP cannot be edited. Make another, with the {name} you want."
            )
        super().__setattr__(name, value)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        for name in (*_ARRAYS, "legal"):
            if (array := getattr(self, name)) is not None:
                array.flags.writeable = False

    @cached_property
    def _start_sums(self) -> np.ndarray:
        return np.cumsum(self.start)

    def unfinished(self) -> np.ndarray:
        """float64 [S]: uniform over the states where acting does more than end with nothing."""
        state = np.arange(self.n_states).repeat(np.diff(self.first[:: self.n_actions]))
        idle = self.terminated & (self.next_state == state) & (self.reward == 0)
        live = np.bincount(state[idle.all() | ~idle], minlength=self.n_states) > 0
        return live / live.sum()

    def rows_of(self, states: np.ndarray) -> np.ndarray:
        """The rows that `states`, bool [S], show: bool [rows]."""
        shown = np.flatnonzero(states) if self.row is None else self.row[states]
        return np.bincount(shown, minlength=self.n_rows) > 0

    def rows_reached(self, taken: np.ndarray) -> np.ndarray:
        """The rows, bool [rows], that call for an action if only those `taken` [rows, A] are."""
        from scipy.sparse import coo_array, csgraph  # slow to import

        reached, n = np.zeros(self.n_rows, bool), self.n_states
        for mdp in timelines.members(timelines.lines_of(self)):
            pair = np.arange(mdp.legal.size).repeat(np.diff(mdp.first))
            moves = (taken if mdp.row is None else taken[mdp.row]).ravel()[pair] & ~mdp.terminated
            links = pair[moves] // self.n_actions, mdp.next_state[moves]
            graph = coo_array((np.ones(moves.sum()), links), (n, n))
            steps = csgraph.dijkstra(graph, indices=np.flatnonzero(mdp.start), min_only=True)
            reached |= mdp.rows_of(np.isfinite(steps))
        return reached

    def fresh(self, render_mode: str | None = None) -> Self:
        """Another env of this MDP, which shares its arrays but not its episode or generator."""
        return self.changed(render_mode=render_mode)

    def changed(self, **attributes: Any) -> Self:
        """A fresh env with these attributes, which are not checked."""
        twin = copy.copy(self)
        vars(twin).pop("_start_sums", None)
        unused = {"_state": None, "_np_random": None, "_np_random_seed": None, "_steps": 0}
        twin.__setstate__(unused | attributes)
        return twin

    def _each(self, change: Callable[["MDP"], "MDP"]) -> "MDP":
        return change(self) if self.timelines is None else timelines.mapped(self, change)

    def with_limit(self, time_limit: int | None) -> "MDP":
        """This MDP under another time limit."""
        return self._each(lambda mdp: mdp.changed(time_limit=checked_limit(time_limit)))

    def with_start(self, start: Any) -> "MDP":
        """This MDP with episodes that begin at an observation, or by one probability for each."""
        return self._each(lambda mdp: mdp.changed(start=observed_start(mdp, start)))

    def staying_in_traps(self) -> "MDP":
        """This MDP with episodes that go on in a trap, as they must to measure reward per step."""
        plain = timelines.members(timelines.lines_of(self))
        if all(mdp.trapped is None for mdp in plain):
            return self
        return self._each(lambda mdp: mdp.changed(terminated=mdp.real_ends(), trapped=None))

    def real_ends(self) -> np.ndarray:
        """The outcomes that the env itself calls terminal, bool [O]."""
        return self.terminated if self.trapped is None else self.terminated & ~self.trapped

    def masked(self) -> "MDP":
        """This MDP with only the advised actions legal."""
        return self if self.advised is None else self._each(_only_advised)

    def to_arrays(self) -> dict[str, np.ndarray]:
        """Everything about this MDP as numeric arrays, for `from_saved`."""
        if self.timelines:
            return timelines.to_arrays(self)
        header = [self.time_limit, self.grid, self.observations.to_json(), self.actions.to_json()]
        arrays = {name: getattr(self, name) for name in _ARRAYS if getattr(self, name) is not None}
        return arrays | {"header": np.frombuffer(bytearray(json.dumps(header), "ascii"), np.uint8)}

    @staticmethod
    def from_saved(arrays: Mapping[str, Any]) -> "MDP":
        """The MDP that `to_arrays` described, checked like any other."""
        saved = {name: np.array(numbers(values, name)) for name, values in arrays.items()}
        try:
            if "timelines" in saved:
                return timelines.from_saved(saved, MDP.from_saved)
            time_limit, grid, observations, actions = json.loads(saved["header"].tobytes())
            start, counts = saved["start"], np.diff(saved["first"])
            n_actions = len(counts) // len(start)
            state, action = np.divmod(np.arange(len(counts)).repeat(counts), n_actions)
            chance, successor, reward, ends = (saved[name] for name in Outcomes._fields[3:-1])
            columns = state, action, chance, successor, reward, ends, saved.get("reward_std")
            mdp = MDP.__new__(MDP)
            mdp._adopt(
                outcomes.from_flat(*columns, len(start), n_actions),
                start,
                time_limit,
                grid=grid and Grid(tuple(grid[0]), tuple(map(tuple, grid[1]))),
                advised=saved.get("advised"),
                row=saved.get("row"),
                observations=Codec.from_json(observations),
                actions=Codec.from_json(actions),
                trapped=saved.get("trapped"),
            )
        except (ArithmeticError, LookupError, TypeError, ValueError) as error:
            raise UsageError(f"The saved MDP is damaged: {error}") from error
        return mdp

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        if self.timelines and len(self.timelines) > 1:
            raise UsageError(
                "Each learner has its own MDP here. Step one of them, mdp.at(learner)."
            )
        super().reset(seed=seed)
        self._elapsed = 0
        return self._enter(self._draw(self.at(0, self._steps)._start_sums))

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        """An illegal action `a` acts as the state's legal action number `a % (how many)`."""
        if self._state is None:
            raise gymnasium.error.ResetNeeded("Call reset before step.")
        choice, state, now = self.actions.encode_one(action), self._state, self.at(0, self._steps)
        if not self.legal[state, choice]:
            if not self.legal[state].any():
                raise gymnasium.error.ResetNeeded("The episode has ended; call reset.")
            choice = self.meant_actions([state])[0, choice]
        pair = state * self.n_actions + choice
        begin, end = now.first[pair], now.first[pair + 1]
        outcome = begin + self._draw(now.probability[begin:end].cumsum())
        reward = float(now.reward[outcome])
        if now.reward_std is not None:
            reward += float(now.reward_std[outcome]) * self.np_random.standard_normal()
        self._elapsed += 1
        if self.timelines:
            self._steps += 1
        truncated = self.time_limit is not None and self._elapsed >= self.time_limit
        observation, info = self._enter(int(now.next_state[outcome]))
        return observation, reward, bool(now.terminated[outcome]), truncated, info

    def meant_actions(self, states: Any = slice(None)) -> np.ndarray:
        """int64 [states, A]: the legal action that each action acts as."""
        legal, action = self.legal[states], np.arange(self.n_actions)
        legal_first = np.argsort(~legal, axis=1, kind="stable")
        place = action % np.maximum(legal.sum(1, keepdims=True), 1)
        return np.where(legal, action, np.take_along_axis(legal_first, place, 1))

    def _draw(self, sums: np.ndarray) -> int:
        """The first entry whose running sum exceeds a uniform number."""
        # Rounding can leave the total just under 1.
        uniform = min(self.np_random.random(), sums[-1] * (1 - 2**-53))
        return int(sums.searchsorted(uniform, "right"))

    def _enter(self, state: int) -> tuple[Any, dict[str, Any]]:
        self._state = state
        mask = self.legal if self.restricted else self.advised
        info = {} if mask is None else {"action_mask": mask[state].astype(np.int8)}
        if info and not isinstance(self.action_space, Discrete):
            info["action_mask"] = info["action_mask"].reshape(mask_shape(self.actions))
        return self.observations.decode_one(state if self.row is None else self.row[state]), info

    def render(self) -> Any:
        grid = self.at(0, self._steps).grid
        if grid is None or self.render_mode is None or self._state is None:
            return None
        return (grid.text if self.render_mode == "ansi" else grid.image)(self._state)


def checked_limit(limit: Any) -> int | None:
    """A time limit in steps; None and -1 both mean that there is none."""
    endless = limit is None or (isinstance(limit, Real) and limit == -1)
    return None if endless else whole("A time limit", limit, 1, 2**63)


def _only_advised(mdp: MDP) -> MDP:
    counts, advised = np.diff(mdp.first), np.ravel(mdp.advised)  # type: ignore[arg-type]
    kept = advised.repeat(counts)
    arrays = mdp.to_arrays()
    arrays |= {name: arrays[name][kept] for name in _PER_OUTCOME if name in arrays}
    return MDP.from_saved(arrays | {"first": np.append(0, np.cumsum(counts * advised))})


def legal_rows(mdp: MDP) -> np.ndarray | None:
    """bool [rows, A], or None if every action is always legal. A dead end allows them all."""
    if not mdp.restricted:
        return None
    acting = np.flatnonzero(mdp.legal.any(1))
    allowed = np.ones((mdp.n_rows, mdp.n_actions), bool)
    allowed[acting if mdp.row is None else mdp.row[acting]] = mdp.legal[acting]
    return allowed
