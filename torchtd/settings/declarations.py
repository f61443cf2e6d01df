"""Every built-in setting, with its type, default, range and help."""

from collections.abc import Collection, Mapping, Sequence
from functools import partial
from typing import Annotated, Any, Protocol, TypeAlias, TypedDict, get_type_hints

from torchtd.checks import MOST
from torchtd.settings.fields import Setting

KEEPABLE = ("tables", "returns", "curves")
ON_REQUEST = ("visits", "regret")  # which take time to record, and so are not kept by default


class Array(Protocol):
    """A NumPy array or a tensor."""

    def __array__(self) -> Any: ...


Numbers: TypeAlias = float | Sequence[float] | Array
Scheduled: TypeAlias = Numbers | str | Sequence[float | str] | None
Choice: TypeAlias = str | Sequence[str] | None

_always = partial(Setting, optional=False)
_task = partial(_always, group="task")
_count = partial(_always, form="constant", whole=True, low=1, high=MOST)
_chance = partial(Setting, low=0, high=1)


class _Subjects(TypedDict, total=False):
    """The two settings that are also given by position."""

    algo: Annotated[
        Any,
        _task(
            "q_learning",
            "control: q_learning, sarsa, expected_sarsa, double_q, double_expected_sarsa, "
            "maxmin_q, speedy_q, n_step_sarsa, tree_backup, q_sigma, sarsa_lambda, q_lambda, "
            "mc_control, off_policy_mc_control, actor_critic; planning: dyna_q, dyna_q_plus, "
            "prioritized_sweeping; average reward: differential_sarsa, differential_q; "
            "prediction: td0, mc, mc_first_visit, n_step_td, lambda_return, td_lambda, "
            "true_online_td_lambda, retrace; or file.py:name for one of your own",
            form="name",
        ),
    ]
    env: Annotated[
        Any,
        _task(
            "Taxi-v4",
            "a Gymnasium id, file.py:Name, module:Name, or the path of a text map",
            form="name",
        ),
    ]


class Keywords(TypedDict, total=False):
    """The keywords of `train`, `sweep` and `Learner`."""

    env_kwargs: Annotated[
        Mapping[str, Any] | Sequence[Mapping[str, Any]] | None,
        _task(None, "the env's keywords, max_episode_steps among them", form="json"),
    ]
    model: Annotated[
        str,
        _task(
            "auto",
            "auto uses the env's exact model or simulator where there is one; required refuses "
            "an env without; never steps the env itself",
            choices=("auto", "required", "never"),
        ),
    ]
    action_mask: Annotated[bool, _task(False, "obey the env's action masks")]
    bins: Annotated[
        int | Sequence[Any] | Array | None,
        _task(
            None,
            "bins for a Box: a count, or for each dimension a count or [count,low,high]",
            form="list",
        ),
    ]
    trust_model: Annotated[bool, _task(False, "vouch for your env's P, which is then checked")]
    start: Annotated[
        Any,
        _task(
            None,
            "where episodes begin: an observation, or one probability for each state",
            form="table",
        ),
    ]
    exploring_starts: Annotated[
        bool, _task(False, "begin each episode with a uniform state and action")
    ]

    n_envs: Annotated[
        int | None,
        _count(
            None,
            "independent learners (default: 1024, or 16 if the env is stepped)",
            group="budget",
        ),
    ]
    steps: Annotated[
        int | None,
        _count(
            None,
            "each learner's budget in steps (default: 500000, or 50000 if the env is stepped)",
            group="budget",
        ),
    ]
    episodes: Annotated[
        int | None, _count(None, "each learner's budget in episodes, instead", group="budget")
    ]

    gamma: Annotated[Numbers, _chance(0.99, "the discount", form="number", optional=False)]
    init: Annotated[Any, _always(0.0, "what tables start at: a number or a table", form="table")]
    trace: Annotated[
        Choice,
        Setting(
            "replacing",
            "whether a visit adds 1 to its trace or sets it to 1",
            choices=("accumulating", "replacing"),
        ),
    ]
    n_step: Annotated[Numbers | None, Setting(4, "n, for the n-step methods", low=1, whole=True)]
    lam: Annotated[Numbers | None, _chance(0.9, "λ, for traces and the λ-return", form="number")]
    # Its range is what float32 can divide by.
    temperature: Annotated[
        Scheduled, Setting(None, "explore by softmax, in place of epsilon", low=1e-30, high=1e30)
    ]
    bonus: Annotated[Scheduled, Setting(None, "explore by acting on Q + bonus / √visits", low=0)]
    epsilon: Annotated[Scheduled, _chance("linear:0.1:0", "the chance of a random action")]
    alpha: Annotated[Scheduled, _chance(0.1, "the step size")]
    policy: Annotated[
        Any,
        Setting(
            "uniform",
            "the policy to predict for: uniform, a run, or a table of actions or probabilities",
            form="table",
        ),
    ]
    behavior: Annotated[
        Any, Setting(None, "the policy that acts, if it is not policy; in its forms", form="table")
    ]
    world_model: Annotated[
        Choice,
        Setting(
            "counts",
            "whether planning uses all of a pair's outcomes, or the last, for an env that changes",
            choices=("counts", "last"),
        ),
    ]
    planning_steps: Annotated[
        Numbers | None,
        Setting(10, "planning updates after each real step", low=0, high=10**7, whole=True),
    ]
    kappa: Annotated[Scheduled, Setting(1e-4, "κ, Dyna-Q+'s bonus for untried time", low=0)]
    theta: Annotated[Scheduled, Setting(1e-4, "the least error that is worth sweeping", low=0)]
    weighting: Annotated[
        Choice,
        Setting(
            None,
            "importance sampling for off-policy Monte Carlo (default: weighted)",
            choices=("weighted", "ordinary"),
        ),
    ]
    sigma: Annotated[Scheduled, _chance(0.5, "σ, how much Q(σ) samples and does not expect")]
    n_tables: Annotated[
        int | Sequence[int] | None,
        Setting(2, "how many tables Maxmin keeps", low=1, high=64, whole=True, form="constant"),
    ]
    eta: Annotated[
        Scheduled,
        Setting(
            None,
            "η, the reward rate's step size as a multiple of alpha (default: a quarter over "
            "the number of state-action pairs)",
            low=0,
        ),
    ]
    actor_alpha: Annotated[Scheduled, Setting(0.1, "the step size of the actor", low=0)]
    dtype: Annotated[
        Any,
        _always(
            None,
            "of the tables (default: float32, or float64 under a visits step size)",
            choices=("float32", "float64"),
        ),
    ]

    seed: Annotated[
        int, _count(0, "selects all the random numbers", low=0, high=2**64 - 1, group="randomness")
    ]
    first_learner: Annotated[
        int,
        _count(
            0, "the first learner's index, to replay one", low=0, high=2**62, group="randomness"
        ),
    ]

    keep: Annotated[
        Collection[str] | None,
        _always(
            None,
            "the per-learner results to keep (default: tables returns curves; also visits, regret)",
            form="list",
            group="results",
        ),
    ]
    snapshots: Annotated[
        int | Collection[int] | Array | None,
        _always(
            None, "points in the budget at which to copy the tables", form="list", group="results"
        ),
    ]
    evaluations: Annotated[
        int | None,
        _count(
            None,
            "how many times to score the tables (default: as often as is cheap)",
            group="results",
        ),
    ]
    curve_points: Annotated[
        int | None,
        _count(
            None,
            "points on each curve (default: 200, if curves are kept or logged)",
            group="results",
        ),
    ]

    device: Annotated[
        Any, _always("auto", "auto, cpu, cuda or cuda:N", form="name", group="machine")
    ]
    engine: Annotated[
        str,
        _always(
            "auto",
            "what runs the learners; all give the same bits",
            choices=("auto", "torch", "numba", "triton"),
            group="machine",
        ),
    ]
    checkpoint_seconds: Annotated[
        float, _always(60.0, "time between checkpoints", form="constant", low=0, group="machine")
    ]


SETTINGS: dict[str, Setting] = {}
for _kind in (_Subjects, Keywords):
    for _name, _hint in get_type_hints(_kind, include_extras=True).items():
        SETTINGS[_name] = _hint.__metadata__[0]
        SETTINGS[_name].name = _name
