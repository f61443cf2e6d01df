"""The vocabulary that every rule is written in.

Code in this vocabulary describes what one learner does. Running it computes nothing: it records
a `Program`, which an engine then runs for all the learners at once.
"""

from torchtd.ops.control import counting, each, repeat_while, when
from torchtd.ops.maths import exp, log, power
from torchtd.ops.memory import Memory, Registers, Table, variables
from torchtd.ops.program import Program, record
from torchtd.ops.value import Operand, Value, constant, maximum, minimum, where

__all__ = [
    "Memory",
    "Operand",
    "Program",
    "Registers",
    "Table",
    "Value",
    "constant",
    "counting",
    "each",
    "exp",
    "log",
    "maximum",
    "minimum",
    "power",
    "record",
    "repeat_while",
    "variables",
    "when",
    "where",
]
