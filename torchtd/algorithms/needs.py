"""What an algorithm asks of a learner, found by recording it once on a stand-in."""

from collections.abc import Iterable
from dataclasses import fields
from typing import NamedTuple

import numpy as np
import torch

from torchtd.algorithms.agent import Agent, Experience
from torchtd.algorithms.algorithm import Algorithm
from torchtd.algorithms.catalog import ALGORITHMS
from torchtd.algorithms.clock import Clock
from torchtd.algorithms.context import Context
from torchtd.algorithms.credit import VALUES, OneStep
from torchtd.algorithms.multistep import History
from torchtd.algorithms.planning import Model
from torchtd.algorithms.rewards import copies_of, is_just, read_only_at
from torchtd.algorithms.tables import Estimates, Transition
from torchtd.errors import UsageError
from torchtd.ops import Memory, Program, Value, record
from torchtd.ops.tape import current_tape
from torchtd.settings.tuning import Tuning
from torchtd.user_code import explain


class Needs(NamedTuple):
    reads: frozenset[str]  # the costly things that a learner must work out for it
    n_tables: int
    metrics: tuple[str, ...]
    state_bytes: int  # for each state, in all of a learner's tables
    exported_bytes: int  # the part of those that a run returns besides Q
    step_bytes: int  # for each step that it remembers


_INTERNAL = "usage", "own_reward"
_known: dict[tuple, Needs] = {}
_OFFERS: dict[type, str] = {
    Value: "a learner's numbers have no .{}; a row has .max(), .sum() and [action], and the rest "
    "are functions in torchtd.rules, such as argmax(q, state, t.tie_break)",
    Estimates: "a table has no .{}; read it as q[state] or q[state, action]",
    Transition: "a step has no .{}; it has "
    + ", ".join(field.name for field in fields(Transition) if field.name not in _INTERNAL),
}


def needs_of(
    algorithm: Algorithm,
    tuning: Tuning,
    n_actions: int,
    real: torch.dtype,
    policies: Iterable[str],
    also: set[str],
) -> Needs:
    """`policies` names those that are given, and `also` what the run wants read in any case."""
    if algorithm not in ALGORITHMS.values():  # whose code may have changed since the last call
        return _measure(algorithm, tuning, n_actions, real, policies, also)
    key = algorithm, tuning.structure, n_actions, real, tuple(policies), frozenset(also)
    if key not in _known:
        _known[key] = _measure(algorithm, tuning, n_actions, real, policies, also)
    return _known[key]


def _measure(
    algorithm: Algorithm,
    tuning: Tuning,
    n_actions: int,
    real: torch.dtype,
    policies: Iterable[str],
    also: set[str],
) -> Needs:
    uniform = dict.fromkeys(policies, np.full((n_actions + 1, n_actions), 1 / n_actions))
    tuning, reads = tuning.part(slice(1)), set(also)
    agent = _stand_in(algorithm, tuning, n_actions, real, uniform, reads)
    reads |= agent.context.usage.reads
    if "behavior" in uniform and not ("chance" in reads or algorithm.overrides("weight")):
        if algorithm.learns_v:
            reads |= {"uncorrected", "chance"}
        elif "next_action" in reads or not issubclass(algorithm.credit, OneStep):
            raise UsageError(
                "This rule predicts Q from the actions that behavior takes, so it must correct "
                "for them with t.next_chance, or define a weight."
            )
    if reads - also - {"next_action", "draws"}:  # each of the others takes memory
        agent = _stand_in(algorithm, tuning, n_actions, real, uniform, reads)
    _refuse_misfits(algorithm, agent, tuning)

    context = agent.context
    sizes = {
        table: rows * table.width * table.dtype.itemsize for table, rows in context.state_tables
    }
    histories = [each for each in context.buffers if isinstance(each, History)]
    return Needs(
        reads=frozenset(reads),
        n_tables=agent.n_tables,
        metrics=agent.metrics,
        state_bytes=sum(size for table, size in sizes.items() if not table.shared),
        exported_bytes=sum(sizes.get(each, 0) for each in context.exports.values()),
        step_bytes=sum(t.width * t.dtype.itemsize for each in histories for t in each.tables),
    )


def _stand_in(
    algorithm: Algorithm,
    tuning: Tuning,
    n_actions: int,
    real: torch.dtype,
    policies: dict[str, np.ndarray],
    reads: set[str],
) -> Agent:
    """With one more state than actions, so that neither passes for the other."""
    memory = Memory(1, torch.device("cpu"), real)
    clock = Clock(memory, np.zeros(1, np.uint64), "steps")
    my = memory.scope("env").registers(state=torch.int32, reward=real, ended=torch.bool)
    scope = memory.scope("agent")  # so that its tables have the names that they have in a run
    context = Context(scope, clock, tuning, (n_actions + 1, n_actions), reads | {"draws"})

    def step() -> None:
        action = agent.act(my.state)
        agent.learn(Experience(my.state, action, my.reward, my.state, my.ended, my.ended))
        for method in filter(algorithm.overrides, ("estimate", "result")):
            agent.row(method, my.state)

    try:
        agent = Agent(algorithm, context, policies)
        program = record(step, real)
        if agent.credit.combines_rewards:
            record(lambda: _study_rewards(agent, program), real)
        varies = algorithm not in ALGORITHMS.values() and str(program) != str(record(step, real))
    except Exception as error:
        if isinstance(error, AttributeError) and type(error.obj) in _OFFERS:
            error.args = (_OFFERS[type(error.obj)].format(error.name),)
        raise UsageError(f"Cannot compile the rule: {explain(error, algorithm.source)}") from error
    if varies:
        raise UsageError(
            "The rule computes something else each time that Python runs it, and Python does not "
            "run it at each step. Draw random numbers from t.random, and keep what changes in a "
            "Number() or a Table()."
        )
    return agent


def _study_rewards(agent: Agent, step: Program) -> None:
    """Note among the rule's reads whether its target changes the reward. `step` is all it does."""
    context, credit, q = agent.context, agent.credit, agent.q
    kinds = (torch.int32, torch.int32, context.memory.real, torch.int32, torch.bool, torch.bool)
    my = context.memory.scope("probe").registers(
        **dict(zip(Experience._fields, kinds, strict=True))
    )
    taken = Experience(*(getattr(my, name) for name in Experience._fields))
    state, action = taken.state.below(context.n_states), taken.action.below(context.n_actions)
    context.begin(state, 0)
    t = agent.transition(q, taken._replace(state=state, action=action))
    t, nodes = t.but(random=context.now.random), current_tape().nodes

    # A copy of Q that the target reads only at S′ is bootstrapped from, as a target network is.
    begin = len(nodes)
    credit.own_reward(q, t)
    copies = copies_of(q.table, step) & read_only_at(t.next_state.node, nodes[begin:])
    credit.value_tables |= {table.name for table in copies}
    if not is_just(t.reward.node, credit.own_reward(q, t).node, nodes):
        context.usage.reads.update({"own_reward", *(VALUES + name for name in credit.value_tables)})


def _refuse_misfits(algorithm: Algorithm, agent: Agent, tuning: Tuning) -> None:
    """What would otherwise be ignored in silence."""
    one_step = issubclass(algorithm.credit, OneStep)
    if agent.n_tables > 1 and (not one_step or algorithm.predicts):
        raise UsageError("A rule with several tables, or q.other, works only as one-step control.")
    if algorithm.learns_v and issubclass(algorithm.credit, Model):
        raise UsageError(
            "Planning picks its actions regardless of the policy, so it cannot learn that policy's "
            'V. Learn Q, with predicts="q" for a given policy.'
        )
    if algorithm.overrides("weight") and one_step:
        raise UsageError("A weight needs credit that travels further than one step, like Traces.")
    if "weighting" in tuning and not (agent.credit.weight and agent.credit.weighs_whole_returns):
        raise UsageError("weighting applies only to off-policy Monte Carlo. Leave it out.")
    if algorithm.critic and not (algorithm.overrides("chances") and algorithm.overrides("result")):
        raise UsageError("A critic has no action values, so define chances and result.")
