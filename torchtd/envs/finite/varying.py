"""The kernel's side of MDPs that differ by learner or by step."""

import numpy as np
import torch

from torchtd.envs.finite import timelines
from torchtd.envs.finite.dynamics import FiniteDynamics
from torchtd.envs.finite.lottery import Lottery
from torchtd.envs.finite.mdp import MDP
from torchtd.envs.finite.outcomes import Outcomes
from torchtd.ops import Memory, Value, when
from torchtd.ops.rng import Draws, Purpose


class VaryingDynamics(FiniteDynamics):
    """All the members as one MDP, in which state `s` of member `m` is `m * n_states + s`."""

    def __init__(
        self, mdp: MDP, memory: Memory, learners: np.ndarray | None, start: np.ndarray | None
    ) -> None:
        lines = timelines.lines_of(mdp)
        members, phases = list(timelines.members(lines)), timelines.phases(lines)
        super().__init__(_side_by_side(mdp), memory)
        self.n_states, self.changes = mdp.n_states, len(phases) > len(lines)

        chances = np.array([each.start if start is None else start for each in members])
        first = np.append(0, np.count_nonzero(chances, axis=1).cumsum())
        self.start_lottery = Lottery(memory, first, chances[chances > 0])
        states = np.flatnonzero(chances)[self.start_lottery.entries]
        self.start_states, self.slow_start = memory.shared(states, torch.int32), True

        # A phase ends where the next begins. A timeline's last ends at 0, which never comes.
        self.ends = memory.shared(np.roll(phases[:, 0], -1), torch.int64)
        self.members = memory.shared(phases[:, 1], torch.int32)
        line = (np.arange(memory.n_envs) if learners is None else learners) % len(lines)
        self.time = memory.registers(taken=torch.int64, phase=torch.int32)
        self.time["phase"].copy_(torch.from_numpy(np.flatnonzero(phases[:, 0] == 0)[line]))

    def start(self, draws: Draws) -> None:
        entry = self.start_lottery.draw(self.members[self.time.phase], draws.bits(Purpose.START))
        self.my.state = self.start_states[entry]

    def step(self, action: Value, draws: Draws) -> tuple[Value, Value]:
        outcome, time = super().step(action, draws), self.time
        if self.changes:
            time.taken += 1
            with when(time.taken == self.ends[time.phase], rare=True):
                moved = self.members[time.phase + 1] - self.members[time.phase]
                self.my.state += moved * self.n_states
                time.phase += 1
        return outcome


def _side_by_side(mdp: MDP) -> MDP:
    members, n_states = list(timelines.members(timelines.lines_of(mdp))), mdp.n_states
    noise = [0 * each.reward if each.reward_std is None else each.reward_std for each in members]
    table = Outcomes(
        len(members) * n_states,
        mdp.n_actions,
        np.append(0, np.concatenate([np.diff(each.first) for each in members]).cumsum()),
        np.concatenate([each.probability for each in members]),
        np.concatenate([each.next_state + m * n_states for m, each in enumerate(members)]),
        np.concatenate([each.reward for each in members]),
        np.concatenate([each.terminated for each in members]),
        np.concatenate(noise) if any(map(np.any, noise)) else None,
    )
    row = np.tile(np.arange(n_states) if mdp.row is None else mdp.row, len(members))
    start = np.pad(mdp.start, (0, table.n_states - n_states))
    return MDP.assemble(table, start, row=row, observations=mdp.observations, trapped=None)
