"""A batch of agents with their tables, made from plans that differ only in numbers."""

from functools import partial

import numpy as np
import torch

from torchtd.algorithms.agent import Agent, Experience, StepStats
from torchtd.algorithms.clock import Clock
from torchtd.algorithms.context import Context
from torchtd.checks import MOST
from torchtd.engines import Kernel, build_kernel
from torchtd.envs.finite.mdp import legal_rows
from torchtd.ops import Memory, Table, Value, when, where
from torchtd.ops.memory import zeros
from torchtd.ops.rng import learner_keys
from torchtd.results.acting import ALLOWED, FORBIDDEN
from torchtd.settings.tuning import Tuning
from torchtd.training.plan import RunPlan

IN_PASSING, BY_ENDING = 1, 2  # the bits of `entered`
Which = torch.Tensor | slice


class Population:
    def __init__(self, plans: list[RunPlan], modelled: bool) -> None:
        """`modelled` learners take the legal actions from the MDP; others learn them as they go."""
        self.plan = plan = plans[0]
        sizes = [each.n_envs for each in plans]
        self.learners = np.concatenate([e.first_learner + np.arange(e.n_envs) for e in plans])
        self.keys = np.concatenate(
            [learner_keys(each.settings.seed, each.first_learner, each.n_envs) for each in plans]
        )
        self.memory = memory = Memory(sum(sizes), plan.device, plan.real)
        self.clock = Clock(memory, self.keys, plan.unit)
        tuning = Tuning.joined(each.tuning for each in plans)
        self.gamma: np.ndarray = tuning["gamma"].start
        self.largest_init = np.repeat([np.abs(each.init).max() for each in plans], sizes)
        mdp = plan.env.mdp if modelled else None
        shape = plan.env.observations.size, plan.env.actions.size
        self.context = Context(memory.scope("agent"), self.clock, tuning, shape, plan.needs.reads)

        self.legal: Table | None = None
        self.legal_seen: Table | None = None
        if mdp and (allowed := legal_rows(mdp)) is not None:
            self.legal = memory.shared(allowed, torch.bool)
        elif plan.env.masked and not mdp:
            self.legal = self.context.table("legal", shape[1], torch.bool, fill=True)
            self.legal_seen = self.context.table("legal_seen", shape[1], torch.int32)
        self.context.legal = self.legal
        self.agent = Agent(plan.algorithm, self.context, plan.policies)
        self.readers: dict[str, _Reader] = {}

        # Without a model, the states that only termination enters are found by watching.
        self.entered: Table | None = None
        if self.largest_init.any():
            for tables, each in zip(self.tables.split(sizes), plans, strict=True):
                tables.copy_(torch.from_numpy(each.init))
            if mdp:
                from torchtd.exact import terminal_rows

                for own, which in mdp.in_force(self.learners, 0):
                    ended = torch.tensor(terminal_rows(own), device=plan.device)[:, None, None]
                    self.tables[which] = self.tables[which].masked_fill_(ended, 0)
            else:
                self.entered = self.context.table("entered", 1, torch.int32)

    def allow(self, row: Value, mask: Value | None) -> None:
        """In a kernel: note which actions the env allows in `row`, if it says as it goes."""
        if self.legal and self.legal_seen and mask is not None:
            self.legal[row] = mask
            self.legal_seen[row] |= where(mask, ALLOWED, FORBIDDEN)

    def act(self, row: Value, mask: Value | None = None) -> Value:
        """In a kernel: each learner's action."""
        self.allow(row, mask)
        return self.agent.act(row)

    def learn(self, step: Experience, next_mask: Value | None = None) -> StepStats:
        """In a kernel: learn from `step`."""
        with when(~step.terminated):
            self.allow(step.next_state, next_mask)
        if self.entered:
            self.entered[step.state] |= IN_PASSING
            self.entered[step.next_state] |= where(step.terminated, BY_ENDING, IN_PASSING)
        return self.agent.learn(step)

    @property
    def tables(self) -> torch.Tensor:
        """A view of the estimates, [n_envs, S, tables, A]."""
        return self.agent.q.table.tensor.unflatten(1, (-1, self.agent.n_tables))

    def estimates(self, which: Which = slice(None)) -> torch.Tensor:
        """Q as users see it, [n_envs, S, A]. It is the live table where that will do."""
        self.context.check()
        if self.plan.algorithm.overrides("estimate"):
            q = self._read("estimate")[which]
        else:
            q, *others = self.tables[which].unbind(2)
            if others:
                total = zeros(q.numel(), q.dtype, q.device).view(q.shape)
                for table in others:
                    q = torch.add(q, table, out=total)
                q.div_(self.agent.n_tables)
        return q.masked_fill(self.entered.tensor[which] == BY_ENDING, 0) if self.entered else q

    def for_scoring(self, which: torch.Tensor | slice = slice(None)) -> dict[str, torch.Tensor]:
        """The estimates as "q", and the "preferences" where those are another table."""
        tables = {"q": self.estimates(which)}
        if self.plan.algorithm.overrides("result"):
            tables["preferences"] = self.preferences(which)
        return tables

    def preferences(self, which: Which = slice(None)) -> torch.Tensor:
        """[n_envs, S, A], whose best legal action in each row is the learned policy's."""
        if self.plan.algorithm.overrides("result"):
            return self._read("result")[which]
        return self.estimates(which)

    def exports(self) -> dict[str, torch.Tensor]:
        """What a run returns besides its estimates, each [n_envs, ...]."""
        found = {
            f"table/{name}": each.tensor.squeeze(2) if isinstance(each, Table) else each
            for name, each in self.context.exports.items()
        }
        if self.plan.algorithm.overrides("result"):
            found["preferences"] = self.preferences()
        if self.plan.record.stochastic:
            found["chances"] = self._read("chances")
        if self.legal and self.legal_seen:
            found |= {"legal": self.legal.tensor, "legal_seen": self.legal_seen.tensor}
        if self.agent.visits and "visits" in self.plan.settings.keep:
            found["visits"] = self.agent.visits.tensor
        return found

    def _read(self, method: str) -> torch.Tensor:
        return self.reader(method).read(self.tables.shape[1])

    def reader(self, method: str) -> "_Reader":
        if method not in self.readers:
            self.readers[method] = _Reader(self, method)
        return self.readers[method]

    def grow(self, n_rows: int) -> None:
        """Have rows for `n_rows` states. New ones start as the last is, which no step has used."""
        for table, per_state in self.context.state_tables:
            if (more := n_rows - table.rows // per_state) > 0:
                table.grow(n_rows * per_state, table.tensor[:, -per_state:].repeat(1, more, 1))
        self.context.size["states"].fill_(self.tables.shape[1])

    def positions(self) -> np.ndarray:
        """How much of its budget each learner has spent, [n_envs]."""
        return self.clock.now[self.plan.unit].cpu().numpy()

    def abandon_episodes(self) -> None:
        """Start afresh, without learning any more from the episodes under way."""
        self.clock.now["age"].zero_()
        for buffer in self.context.buffers:
            if buffer.episodic:
                buffer.my["length"].zero_()

    def make_room(self) -> int:
        """Between launches: grow the lists that are full. Returns how many steps surely fit."""
        self.context.check()
        return min((buffer.make_room() for buffer in self.context.buffers), default=MOST)


class _Reader:
    """Runs one of the algorithm's methods on every state."""

    def __init__(self, population: Population, method: str) -> None:
        self.memory, agent = population.memory, population.agent
        width = agent.q.table.width if method == "estimate" else population.context.n_actions
        shape = self.memory.n_envs, 1, width
        self.rows = Table(method, shape, self.memory.real, self.memory.device, shared=False)
        self.my = self.memory.given(torch.int32, state=0)
        step = partial(self._step, agent, method)
        self.kernel: Kernel = build_kernel(step, self.memory, population.plan.engine)

    def _step(self, agent: Agent, method: str) -> None:
        self.rows[self.my.state] = agent.row(method, self.my.state)
        self.my.state += 1

    def read(self, n_states: int) -> torch.Tensor:
        if n_states != self.rows.rows:
            self.rows.allocate(self.memory.n_envs, n_states)
        self.my["state"].zero_()
        self.kernel(n_states)
        return self.rows.tensor.clone()
