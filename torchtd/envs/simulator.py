"""The base of an env whose steps run inside the learners' kernel. docs/simulators.md builds one."""

import copy
from collections.abc import Mapping
from typing import Any, Self

import gymnasium
from gymnasium.spaces import Dict

from torchtd.envs.finite.mdp import checked_limit
from torchtd.envs.simulated.dynamics import parameters_of
from torchtd.envs.simulated.host import HostKernels
from torchtd.errors import UsageError, unknown
from torchtd.ops.distributions import Random

_Env: Any = gymnasium.Env  # hidden from type checkers, as subclasses write other signatures
_FLOAT_DTYPES = ("float64", "float32", "run")
_BOOKKEEPING = ("_kernels", "_elapsed", "_np_random", "_np_random_seed")


class Simulator(_Env):
    """An env that is written for one learner in the words of `torchtd.rules`, and then compiled.

    A subclass gives `observation_space`, `action_space` and `state`, and writes `reset`, `step`,
    `observe` and perhaps `legal`. In those methods its NumPy arrays can be indexed by the state.
    From outside it is an ordinary Gymnasium env, whose state can be read and set as attributes.

    Attributes:
        state: Each name's type: float, int or bool, np.float32 or np.int32, or for a row a list
            such as `[int] * 9`.
        float_dtype: What its floats are: "float64" as in Python, "float32", or "run" for the
            dtype of the run, which a subclass does not inherit.
        parameters: Each name's default. They are keywords and attributes, and one that is given
            as a sequence has entry i for learner i.
        time_limit: The steps after which an episode is truncated, if any.
        bins: The bins to use where none are given.
        defaults: Settings of `train` that suit this env, with those bins.
        random: The draws of `reset` and `step`.
    """

    state: Mapping[str, Any] = {}
    parameters: Mapping[str, float] = {}
    float_dtype = "float64"
    time_limit: int | None = None
    bins: Any = None
    defaults: Mapping[str, Any] = {}
    random: Random
    _kernels: HostKernels | None = None

    def __init__(self, render_mode: str | None = None, **parameters: Any) -> None:
        for name in parameters.keys() - self.parameters.keys():
            raise unknown(f"{type(self).__name__} parameter", name, self.parameters)
        self.__dict__.update(parameters, render_mode=render_mode)

    def __init_subclass__(cls) -> None:
        if not (isinstance(cls.state, Mapping) and isinstance(cls.parameters, Mapping)):
            raise UsageError(
                f"{cls.__name__}'s state and parameters must be dicts, such as "
                "state = {'x': int} and parameters = {'fee': 0.1}."
            )
        for name in {*cls.state, *cls.parameters} & {*dir(Simulator), "random"}:
            raise UsageError(f"{cls.__name__}'s state and parameters cannot be called {name}.")
        if cls.float_dtype not in _FLOAT_DTYPES:
            raise unknown("float_dtype", cls.float_dtype, _FLOAT_DTYPES)
        if cls.float_dtype == "run" and "float_dtype" not in vars(cls):
            cls.float_dtype = "float64"  # only its parent is known to be right in float32
        for name, default in vars(cls).get("parameters", {}).items():
            setattr(cls, name, default)

    def reset(self, *args: Any, **kwargs: Any) -> Any:
        """Write `reset(self)` to set all of the state. Callers get Gymnasium's `reset`."""

    def step(self, *args: Any, **kwargs: Any) -> Any:
        """Write `step(self, action)` to change the state and return `reward, terminated`.

        Callers get Gymnasium's `step`.
        """
        raise NotImplementedError("a Simulator needs a method step(self, action)")

    def observe(self) -> Any:
        """The observation's numbers in order, or by key for a Dict. By default, the whole state."""
        state = {name: getattr(self, name) for name in self.state}
        return state if isinstance(self.observation_space, Dict) else tuple(state.values())

    def legal(self) -> Any:
        """One condition for each action, which says whether it may be taken. By default all may."""

    @property
    def restricted(self) -> bool:
        """Whether it says which actions are legal."""
        return type(self).legal is not Simulator.legal

    @property
    def n_learners(self) -> int | None:
        """How many learners its parameters have values for, or None if all share them."""
        return min((len(v) for v in parameters_of(self).values() if v.ndim), default=None)

    def fresh(self, render_mode: str | None = None) -> Self:
        """Another env of this simulator, with an episode and a generator of its own."""
        twin = copy.copy(self)
        twin.render_mode, twin._np_random, twin._np_random_seed = render_mode, None, None
        twin.__dict__.pop("_elapsed", None)
        return twin

    def with_limit(self, time_limit: int | None) -> Self:
        """This simulator under another time limit."""
        twin = self.fresh(self.render_mode)
        twin.time_limit = checked_limit(time_limit)
        return twin

    def __getattribute__(self, name: str) -> Any:
        # A subclass's own reset and step only ever run on a stand-in, to be recorded.
        return super().__getattribute__(f"_gymnasium_{name}" if name in ("reset", "step") else name)

    def __setattr__(self, name: str, value: Any) -> None:
        if not (name in self.state or name in self.parameters or name in _BOOKKEEPING):
            self._kernels = None  # which have the old value compiled in
        super().__setattr__(name, value)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_kernels": None}

    def _gymnasium_reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        if options:
            raise UsageError("A Simulator's reset takes no options; set its state afterwards.")
        gymnasium.Env.reset(self, seed=seed)
        self._kernels, self._elapsed = self._kernels or HostKernels(self), 0
        return self._kernels.reset(self)

    def _gymnasium_step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        if "_elapsed" not in vars(self):
            raise gymnasium.error.ResetNeeded("Call reset before step.")
        self._kernels = self._kernels or HostKernels(self)
        observation, reward, terminated, info = self._kernels.step(self, action)
        self._elapsed += 1
        truncated = self.time_limit is not None and self._elapsed >= self.time_limit
        return observation, reward, terminated, truncated, info
