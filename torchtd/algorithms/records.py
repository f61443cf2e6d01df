"""Lists of records with named fields, such as a learned model or a queue."""

from typing import Any, Literal, NamedTuple

import torch

from torchtd.algorithms.buffer import Buffer
from torchtd.algorithms.context import Context
from torchtd.algorithms.parts import Kept
from torchtd.errors import UsageError
from torchtd.ops import Operand, Value, clip, constant
from torchtd.ops.value import as_value

Kind = type[float] | type[int] | type[bool] | Literal["state", "action"]


class Records(Kept):
    """Numbered records, all zero at first. `self.name[k].field` is read and assigned.

    Any whole number is an index, and one outside the list stands for its nearer end.

    Args:
        per: "state" or "pair" for as many records as there are of those. With None the list
            starts empty, has a `length`, and grows by `append`, at most `n_actions` + 1 times
            in a step.
        **fields: Each one's kind: float, int, bool, "state" or "action".
    """

    def __init__(self, per: Literal["state", "pair"] | None = None, **fields: Kind) -> None:
        if per not in ("state", "pair", None) or not fields:
            raise UsageError('Records takes "state", "pair" or None, and then one field or more.')
        for name, kind in fields.items():
            if kind not in (float, int, bool, "state", "action"):
                raise UsageError(f'{name} must be float, int, bool, "state" or "action".')
        self.per, self.fields = per, fields

    def make(self, context: Context) -> "RecordList":
        return RecordList(self, context)


class _Field(NamedTuple):
    kind: Kind
    column: int
    shift: int = 0
    bits: int = 0  # or 0 for the whole word


class RecordList:
    """A record is one row, so that one read fetches it. Actions and flags share words."""

    def __init__(self, declared: Records, context: Context) -> None:
        self.context, self.name = context, declared.name
        whole = (name for name, kind in declared.fields.items() if kind is int)
        self.fits = {name: declared.fit(context, f".{name}") for name in whole}
        self.word = torch.int32 if context.memory.real == torch.float32 else torch.int64
        self.fields: dict[str, _Field] = {}
        width, shared, used = 0, 0, 31
        for name, kind in declared.fields.items():
            bits = {bool: 1, "action": context.n_actions.bit_length()}.get(kind, 0)
            if not bits or used + bits > 31:
                shared, used = (width, 0) if bits else (shared, used)
                width += 1
            self.fields[name] = (
                _Field(kind, shared, used, bits) if bits else _Field(kind, width - 1)
            )
            used += bits
        self.per_state = context.n_actions if declared.per == "pair" else 1
        self.buffer = None
        if declared.per:
            self.table = context.table(self.name, width, self.word, 0, self.per_state)
        else:
            memory = context.memory.scope(self.name)
            self.buffer = Buffer(memory, context.n_actions + 1, False, records=(width, self.word))
            self.table = self.buffer.tables[0]
            context.buffers.append(self.buffer)

    @property
    def length(self) -> Value:
        return self.buffer.my.length if self.buffer else self.context.size.states * self.per_state

    def __getitem__(self, index: Value | int) -> "Record":
        rows = self.buffer.room.capacity if self.buffer else self.length
        return Record(self, clip(as_value(index, torch.int32), 0, rows - 1))

    def append(self, **values: Operand) -> None:
        if not self.buffer:
            raise TypeError(f"{self.name} has a fixed length; assign to one of its records")
        self[self.length].set(**values)
        self.buffer.my.length += 1

    def field(self, name: str) -> _Field:
        if name not in self.fields:
            raise AttributeError(f"{self.name} has {', '.join(self.fields)}, and no {name}")
        return self.fields[name]

    def bound_of(self, kind: Kind) -> int | None:
        return {"state": self.context.n_states, "action": self.context.n_actions}.get(str(kind))


class Record:
    """One of a list's records, as it is whenever a field is read."""

    _list: RecordList
    _index: Value

    def __init__(self, records: RecordList, index: Value) -> None:
        vars(self).update(_list=records, _index=index)

    def __getattr__(self, name: str) -> Value:
        records, (kind, column, shift, bits) = self._list, self._list.field(name)
        word = records.table[self._index][column]
        if kind is float:
            return word.view(records.context.memory.real)
        value = word.to(torch.int32)
        if records.fits.get(name):
            return value.to(torch.int64)
        if bits:
            value = (value >> shift if shift else value) & (2**bits - 1)
        bound = records.bound_of(kind)
        return value != 0 if kind is bool else value.below(bound) if bound else value

    def __setattr__(self, name: str, value: Operand) -> None:
        self.set(**{name: value})

    def set(self, **values: Any) -> None:
        """Assign several fields at once."""
        records, words = self._list, {}
        records.context.usage.require_writable()
        for name, value in values.items():
            kind, column, shift, bits = records.field(name)
            if isinstance(value, Value) and value.width > 1:
                raise TypeError(f"{name} holds one number, and this is a row")
            bound = records.bound_of(kind)
            plain = kind == "action" and value.__class__ is int and 0 <= value < (bound or 0)
            if bound and not plain and getattr(value, "bound", None) != bound:
                raise TypeError(f"{name} holds a {kind}, such as t.{kind}")
            if kind is float:
                words[column] = as_value(value, records.context.memory.real).view(records.word)
                continue
            if fit := records.fits.get(name):
                value = fit(value)
            word = as_value(as_value(value, torch.bool) if kind is bool else value, torch.int32)
            if bits:
                rest = words.get(column, records.table[self._index][column])
                word = (rest & constant(~((2**bits - 1) << shift), torch.int32)) | word * 2**shift
            words[column] = word
        for column, word in words.items():
            records.table[self._index, column] = word
