"""What all engines share: a program, tied to wherever its memory is now."""

import abc
from typing import Protocol

import torch

from torchtd.ops import Program


class Launch(Protocol):
    def __call__(self, steps: int = 1, /, *tensors: torch.Tensor) -> None:
        """Take `steps` steps of each learner, or fewer once none is active.

        `tensors` stand in for the program's ports. Nothing checks that each is contiguous and has
        its port's size, dtype and device.
        """


class Kernel(abc.ABC):
    _abandoned = _paused = False

    def __init__(self, program: Program, n_envs: int, device: torch.device) -> None:
        self.program, self.n_envs, self.device = program, n_envs, device
        self._layout: list | None = None

    @property
    def abandoned(self) -> bool:
        """Whether an interrupt ended the last launch in mid-step, with its memory half updated."""
        return self._abandoned

    @property
    def running(self) -> bool:
        """Whether an abandoned launch still holds the device, so that reading would hang."""
        return False

    def pause(self) -> None:
        """Ask the launch under way to end once each learner has finished its present step."""
        self._paused = True

    def __call__(self, steps: int = 1, /, *tensors: torch.Tensor) -> None:
        self.bound()(steps, *tensors)

    def bound(self) -> Launch:
        """The launch itself, which checks nothing. Ask again once a tensor has grown or moved."""
        layout = [*map(torch.Tensor.data_ptr, self.program.tensors())]
        layout += [table.rows for table in self.program.tables]
        if layout != self._layout:
            self._launch, self._layout = self._bind(), layout
        return self._launch

    @abc.abstractmethod
    def _bind(self) -> Launch: ...
