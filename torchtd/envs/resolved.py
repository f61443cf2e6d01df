"""One description of a task, whatever the user gave as its env."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

import gymnasium
from gymnasium.vector import SyncVectorEnv, VectorEnv

from torchtd.envs.finite.mdp import MDP
from torchtd.envs.gym.bridge import Bridge
from torchtd.envs.gym.copies import Copies
from torchtd.envs.gym.dialects import LONG_SEEDS
from torchtd.envs.gym.makers import MakeEnv
from torchtd.envs.spaces import Codec
from torchtd.errors import UsageError

if TYPE_CHECKING:
    from torchtd.envs.simulator import Simulator

MIN_CAP, CAP_PER_ROW = 100_000, 100


@dataclass(frozen=True)
class ResolvedEnv:
    """A task: its model or simulator where there is one to trust, and always the real env."""

    name: str
    mdp: MDP | None
    reason: str  # why it runs in the kernel, or why not
    observations: Codec
    actions: Codec
    time_limit: int | None
    simulator: "Simulator | None" = None
    extracted: bool = False  # whether `mdp` was found by running the env's code
    action_mask: bool = False
    masked: bool = False  # whether the real env gives legal actions
    n_envs: int | None = None  # fixed by a user's VectorEnv
    alone: bool = False  # its copies share their state, so only one can be stepped at a time
    seed_limit: int = LONG_SEEDS
    signature: str = ""  # tells apart envs of one name, as far as they show what they are
    make_env: MakeEnv | None = field(default=None, repr=False)
    vector_env: VectorEnv | None = field(default=None, repr=False)
    copies: list[gymnasium.Env] | None = field(default=None, repr=False)  # in place of new ones
    # Its copies or VectorEnv have been trained in. Their reset then gets no seed, from which an env
    # might draw another task.
    trained_in: bool = False
    defaults: Mapping[str, Any] = field(default_factory=dict)  # settings that suit this env

    @property
    def source(self) -> Literal["model", "extracted", "simulator", "stepped"]:
        """Where its steps come from."""
        if self.mdp:
            return "extracted" if self.extracted else "model"
        return "simulator" if self.simulator else "stepped"

    @property
    def in_kernel(self) -> bool:
        """Whether its steps can be taken inside the learners' kernel."""
        return self.source != "stepped"

    @property
    def path(self) -> str:
        """How it is run, and why."""
        how = "with the env's model" if self.mdp else "stepping the env"
        return f"{'with a simulator' if self.simulator else how}, because {self.reason}"

    @property
    def episode_cap(self) -> int:
        """The most steps in an episode: the time limit, or a generous number in its place."""
        rows = 0 if self.observations.grows else self.observations.size
        return self.time_limit or max(MIN_CAP, CAP_PER_ROW * rows)

    @property
    def own_copies(self) -> list[Any] | None:
        """The envs that exist already. A `SyncVectorEnv` adds nothing to its own but time."""
        is_sync = type(self.vector_env) is SyncVectorEnv
        return self.copies or (getattr(self.vector_env, "envs", None) if is_sync else None)

    def open(self, n_envs: int) -> Copies | Bridge:
        """The user's VectorEnv, the `copies`, or `n_envs` new envs, behind one interface."""
        codecs, envs = (self.observations, self.actions), self.vector_env
        cap = None if self.time_limit else self.episode_cap
        how: dict[str, Any] = {"masked": self.masked, "cap": cap}
        how["seed_limit"] = None if self.trained_in else self.seed_limit
        if self.copies:
            return Copies(self.copies, *codecs, **how)
        if envs is None:
            assert self.make_env is not None
            if self.alone and n_envs > 1:
                raise UsageError(
                    f"The copies of {self.name} share their state, so learners would disturb each "
                    "other. Move it from the class or a global to self, or use n_envs=1."
                )
            return Copies([self.make_env() for _ in range(n_envs)], *codecs, owned=True, **how)
        if n_envs != envs.num_envs:
            raise UsageError(
                f"n_envs is {n_envs}, but the VectorEnv has {envs.num_envs}; leave n_envs out."
            )
        if self.own_copies:
            return Copies(self.own_copies, *codecs, **how)
        return Bridge(envs, *codecs, **how)
