"""An episodic task as an average-reward learner meets it: one that goes on for ever."""

import numpy as np
import torch

from torchtd.envs.finite.mdp import MDP
from torchtd.ops.memory import require_memory

_BYTES_PER_OUTCOME = 100  # with the solvers' copies


def restarting(mdp: MDP) -> MDP:
    """The MDP in which each termination leads to the start of the next episode."""
    mdp = mdp.staying_in_traps()
    if not mdp.terminated.any():
        return mdp
    starts = np.flatnonzero(mdp.start)
    copies = np.where(mdp.terminated, len(starts), 1)
    needed = _BYTES_PER_OUTCOME * int(copies.sum())
    require_memory(needed, torch.device("cpu"), "Joining each of this env's ends to each start")
    source = np.repeat(np.arange(len(copies)), copies)
    ends, count = mdp.terminated[source], int(mdp.terminated.sum())
    probability, next_state = mdp.probability[source], mdp.next_state[source]
    probability[ends] *= np.tile(mdp.start[starts], count)
    next_state[ends] = np.tile(starts, count)
    return mdp.changed(
        first=np.append(0, copies.cumsum())[mdp.first],
        probability=probability,
        next_state=next_state,
        reward=mdp.reward[source],
        terminated=np.zeros_like(ends),
        reward_std=None,
        time_limit=None,
    )
