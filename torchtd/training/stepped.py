"""Training in an env that is stepped on the host, with one call of the kernel for each step."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

import gymnasium
import numpy as np
import torch

from torchtd.algorithms.agent import Experience
from torchtd.engines import build_kernel
from torchtd.envs.gym.copies import Copies
from torchtd.envs.gym.copying import copier
from torchtd.envs.gym.generators import GlobalGenerators
from torchtd.envs.gym.transitions import Step
from torchtd.envs.gym.trust import layers
from torchtd.envs.resolve import ResolvedEnv
from torchtd.envs.spaces import Codec
from torchtd.errors import UsageError, notice
from torchtd.ops import Table, when
from torchtd.training.metrics import OnlineMetrics
from torchtd.training.population import Population


class SteppedLoop:
    """No learner can wait at one of `stops`, so each leaves a copy of its tables as it passes."""

    def __init__(self, population: Population, metrics: OnlineMetrics, stops: list[int]) -> None:
        self.population, self.metrics = population, metrics
        plan, memory = population.plan, population.memory
        self.observations: Codec = plan.env.observations.admitting()
        self._stops = np.array([*stops, -1])
        self._passing: dict[int, dict[str, torch.Tensor]] = {}
        self._envs: Any = None
        self._started = self._paused = self._closed = False
        self.interruptible = False  # true in the env and the kernel, and false while tables move

        self._rows = memory.given(torch.int32, acted_in=0, action=-1, next_state=0, state=0)
        self._flags = memory.given(torch.bool, real=True, terminated=0, truncated=0, calls=0)
        self._numbers = memory.given(torch.float64, reward=0)
        self._limits = memory.given(torch.int32, stop=0, budget=plan.budget)
        shape = memory.n_envs, 1, plan.env.actions.size
        self._masks = [
            Table(name, shape, torch.bool, plan.device, shared=False) if plan.env.masked else None
            for name in ("next_legal", "legal")
        ]
        self.kernel = build_kernel(self._learn_and_act, memory, plan.engine)

    def _learn_and_act(self) -> None:
        population, rows, flags = self.population, self._rows, self._flags
        next_legal, legal = (table[0] if table else None for table in self._masks)
        with when((rows.action >= 0) & flags.real):
            reward = self._numbers.reward.to(population.memory.real)
            outcome = reward, rows.next_state, flags.terminated, flags.truncated
            step = Experience(rows.acted_in, rows.action, *outcome)
            self.metrics.record(step, population.learn(step, next_legal))
        position, rows.acted_in, rows.action = population.clock.position, rows.state, -1
        with when(position < self._limits.budget):
            rows.action = population.act(rows.state, legal)
        flags.calls = position == self._limits.stop
        if (has_room := population.agent.has_room()) is not None:
            flags.calls |= ~has_room

    @cached_property
    def _port(self) -> list[Any]:
        """The tensors from which the kernel reads a step, in the order of `Step`'s fields."""
        rows, flags = self._rows, self._flags
        next_legal, legal = (table and table.tensor[:, 0] for table in self._masks)
        outcome = self._numbers["reward"], flags["terminated"], flags["truncated"], next_legal
        return [flags["real"], rows["next_state"], *outcome, rows["state"], legal]

    def _start(self) -> None:
        """Begin new episodes, as a resumed run must too, since an env cannot be saved."""
        population = self.population
        steps = population.clock.now["steps"].cpu().numpy().astype(np.uint64)
        if steps.any():
            notice("This env's state could not be saved, so each learner starts a new episode.")
        seeds = ((population.keys >> 1) ^ steps).tolist()
        self._generators = GlobalGenerators(seeds)
        self.interruptible = True
        if steps.any() and self._envs is None:
            self._open_as_at_first()
        with self._generators:
            envs = self._envs or self._open()
            self._shared = None  # the step whose arrays are the kernel's own
            if isinstance(envs, Copies) and population.plan.device.type == "cpu":
                self._shared = Step._make(
                    None if each is None else each.numpy() for each in self._port
                )
                envs.write_to(self._shared)
            state, legal = envs.reset(seeds)
        self._started, self.interruptible = True, False
        _fill(self._rows["state"], state)
        _fill(self._port[-1], legal)
        population.abandon_episodes()
        self.metrics.my["episode_return"].zero_()
        self._aim()
        self._fit_tables()()

    def _open(self) -> Any:
        env = replace(self.population.plan.env, observations=self.observations)
        self._envs = env.open(len(self.population.keys))
        return self._envs

    def _open_as_at_first(self) -> None:
        """On resuming, so that envs which draw their task when made draw the same one again."""
        with GlobalGenerators((self.population.keys >> 1).tolist()):
            self._open()

    def env_to_score(self, training_goes_on: bool) -> ResolvedEnv | None:
        """The env with each learner's own copy, as copies may differ. None once those are gone."""
        env = replace(self.population.plan.env, trained_in=True)
        if env.vector_env is not None:
            return env
        if self._envs is None and not self._closed:  # it was resumed, and has taken no step since
            self._open_as_at_first()
            env = replace(env, trained_in=False)
        if self._envs is None or (self._closed and self.holds_resources):
            return None
        try:
            copies = self._envs.envs
            return replace(
                env, copies=[copier(e)() for e in copies] if training_goes_on else copies
            )
        except UsageError:
            notice("This env cannot be copied as it trains, so this evaluation is in new ones.")
            return self.population.plan.env

    @property
    def holds_resources(self) -> bool:
        """Whether closing the envs may put them out of use, so that scoring must come first."""
        if self.population.plan.env.vector_env is not None:
            return True
        plain = gymnasium.Env.close, gymnasium.Wrapper.close
        copies = self._envs.envs if self._envs else []
        return any(type(layer).close not in plain for each in copies for layer in layers(each))

    def advance(self, stop: int, steps: int) -> None:
        """Take up to `steps` steps, or fewer if that brings every learner to `stop`."""
        try:
            if not self._started:
                self._start()
            self._advance(stop, steps)
        except BaseException:
            self._grow()  # the env may have raised just after showing something new
            if self.interruptible and not self.kernel.abandoned and self._read()[1].any():
                self._copy_tables()  # an interrupt came just as a learner reached its stop
            raise

    def pause(self) -> None:
        """Make `advance` return early, between two steps."""
        self._paused = True

    def _advance(self, stop: int, steps: int) -> None:
        step_envs, shared, observations = self._envs.step, self._shared, self.observations
        on_host = self.population.plan.device.type == "cpu"
        actions, calls = self._read()
        launch, n_rows, quiet = self._fit_tables(), observations.size, bytes(len(calls))
        self._paused = False
        with self._generators:
            for _ in range(steps):
                if (step := step_envs(actions)) is not shared:
                    self._send(step)
                if observations.size != n_rows:
                    launch, n_rows = self._fit_tables(), observations.size
                launch(1)
                if not on_host:
                    actions, calls = self._read()
                if calls.tobytes() != quiet:
                    self.interruptible = False
                    self._copy_tables()
                    launch = self._fit_tables()
                    if self.population.positions().min() >= stop:
                        break
                if self._paused:
                    break
        self.interruptible = False

    def _read(self) -> tuple[np.ndarray, np.ndarray]:
        """The actions, and who needs the host. On the CPU these are views, which stay true."""
        return self._rows["action"].cpu().numpy(), self._flags["calls"].cpu().numpy()

    def _send(self, step: Step) -> None:
        real = np.True_ if step.real is None else step.real
        for tensor, values in zip(self._port, (real, *step[1:]), strict=True):
            _fill(tensor, values)

    def _fit_tables(self) -> Any:
        """Make room for the next step, and give the kernel's launch for the tables as they are."""
        self.interruptible = False
        self._grow()
        self.population.make_room()
        self.interruptible = True
        return self.kernel.bound()

    def _grow(self) -> None:
        if self.observations.grows:
            self.population.grow(self.observations.size)

    def _aim(self) -> None:
        ahead = self._stops[:-1].searchsorted(self.population.positions(), "right")
        _fill(self._limits["stop"], self._stops[ahead])

    def _copy_tables(self) -> None:
        positions = self.population.positions()
        arrived = positions == self._limits["stop"].cpu().numpy()
        for stop in set(positions[arrived].tolist()) - {self.population.plan.budget}:
            which = torch.from_numpy(np.flatnonzero(arrived & (positions == stop)))
            copies = self._passing.setdefault(stop, {})
            for name, own in self.population.for_scoring(which).items():
                if name not in copies:
                    copies[name] = own.new_zeros(len(positions), *own.shape[1:])
                copies[name] = with_rows(copies[name], own.shape[1])
                copies[name][which] = own
        self._aim()

    def tables_at(self, stop: int) -> dict[str, torch.Tensor]:
        """Each learner's q, and any other preferences, as they were when it passed `stop`."""
        self._passing = {at: copies for at, copies in self._passing.items() if at >= stop}
        copies = self._passing.get(stop) or self.population.for_scoring()
        return {name: with_rows(each, self.observations.size) for name, each in copies.items()}

    def state(self) -> dict[str, torch.Tensor]:
        """What a resumed run needs besides the population's memory."""
        state = {
            f"passing{stop}/{name}".removesuffix("/q"): each
            for stop, copies in self._passing.items()
            for name, each in copies.items()
        }
        if self.observations.grows:
            state["observations"] = torch.from_numpy(self.observations.to_array())
        return state

    def restore(self, state: Mapping[str, torch.Tensor]) -> None:
        """Call this before the population's memory is restored."""
        if self.observations.grows:
            self.observations = Codec.from_array(state["observations"]).admitting()
            self._grow()
        for key, each in state.items():
            if key.startswith("passing"):
                stop, _, name = key.removeprefix("passing").partition("/")
                copies = self._passing.setdefault(int(stop), {})
                copies[name or "q"] = each.to(self.population.plan.device, copy=True)

    def close(self) -> None:
        self._closed = True
        if self._envs is not None:
            self._envs.close()


def _fill(tensor: Any, values: Any) -> None:
    if tensor is None:
        return
    if tensor.is_cpu:
        tensor.numpy()[...] = values  # a fifth of the time of copy_
    else:
        tensor.copy_(torch.tensor(values, device="cpu"))


def with_rows(tables: torch.Tensor, n_rows: int) -> torch.Tensor:
    """`tables` [n, rows, A], grown to `n_rows` by repeating the last row, which is never met."""
    if tables.shape[1] == n_rows:
        return tables
    return tables[:, torch.arange(n_rows, device=tables.device).clamp(max=tables.shape[1] - 1)]
