"""A stand-in for a CUDA card, so that the code for GPUs runs on any machine.

Tensors stay in the CPU's memory. A flag on their storage says that they are on the card, and a
TorchFunctionMode raises where CUDA would. Triton launches have their arguments checked, and then
run on the numba engine. `install` cannot be undone, so it needs a process of its own.
"""

import contextlib
import io
import os
import types
from unittest import mock

import numpy as np
import pytest
import torch
from torch.overrides import TorchFunctionMode

CARD = torch.device("cuda", 0)
CUDA_ANSWERS = {
    "is_available": True,
    "device_count": 1,
    "current_device": 0,
    "set_device": None,
    "synchronize": None,
    "memory_reserved": 0,
    "memory_allocated": 0,
    "mem_get_info": (8 * 10**9, 8 * 10**9),
    "get_device_properties": types.SimpleNamespace(multi_processor_count=132),
}
ATTRIBUTES = {torch.Tensor.device: CARD, torch.Tensor.is_cuda: True, torch.Tensor.is_cpu: False}
# Functions that read no values, and so take tensors on any devices.
METADATA_ONLY = {"data_ptr", "device", "__len__", "__hash__"}
METADATA_ONLY |= {"view_as", "expand_as", "reshape_as", "is_same_size"}
# Functions that make the host wait for the card, which a CUDA graph cannot hold.
SYNCHRONIZING = {"item", "tolist", "nonzero", "unique", "equal"}
SYNCHRONIZING |= {"__bool__", "__int__", "__float__", "__index__"}
CHECKED_STEPS = 4  # of each kernel of the torch engine; checking a step costs ten times the step

unchecked = torch._C.DisableTorchFunction
graph = types.SimpleNamespace(is_capturing=False)


def is_on_card(tensor):
    with unchecked():
        return tensor.layout == torch.strided and hasattr(tensor.untyped_storage(), "on_card")


def put_on_card(result):
    with unchecked():
        for tensor in tensors_in(result):
            tensor.untyped_storage().on_card = True
    return result


def tensors_in(nested):
    if isinstance(nested, torch.Tensor):
        yield nested
    elif isinstance(nested, list | tuple):
        for each in nested:
            if isinstance(each, torch.Tensor | list | tuple):
                yield from tensors_in(each)


def names_card(device):
    return isinstance(device, int) or str(device).startswith("cuda")


def synchronize(operation):
    if graph.is_capturing:
        raise RuntimeError(f"CUDA error: {operation} is not permitted while capturing a graph")


def mixed_devices(operation):
    return RuntimeError(f"{operation} was given tensors on both cuda:0 and cpu")


class CudaRules(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), getattr(func, "__name__", "")
        if name == "__get__":
            is_answered = func.__self__ in ATTRIBUTES and is_on_card(args[0])
            return ATTRIBUTES[func.__self__] if is_answered else func(*args)
        if name in METADATA_ONLY:
            return func(*args, **kwargs)
        if name in ("cpu", "cuda"):
            return move(args[0], name == "cuda")
        if name == "to":
            return tensor_to(*args, **kwargs)
        kwargs.pop("pin_memory", None)
        inputs = list(tensors_in([*args, *kwargs.values()]))
        uses_card = any(map(is_on_card, inputs))
        if kwargs.get("device") is not None and (uses_card or names_card(kwargs["device"])):
            return create(func, args, kwargs, inputs)
        if not uses_card:
            return func(*args, **kwargs)
        if name in SPECIAL_CASES:
            return SPECIAL_CASES[name](func, *args, **kwargs)
        return compute(func, args, kwargs, inputs)


def move(tensor, to_card, dtype=None, copy=False):
    crosses = to_card != is_on_card(tensor)
    if crosses:
        synchronize("a copy between host and card")
    tensor = tensor.to(dtype or tensor.dtype, copy=copy or crosses)
    return put_on_card(tensor) if to_card else tensor


def tensor_to(tensor, *args, **kwargs):
    to_card, dtype = is_on_card(tensor), None
    for each in (*args, *kwargs.values()):
        if isinstance(each, torch.Tensor):
            to_card, dtype = is_on_card(each), each.dtype
        elif isinstance(each, torch.dtype):
            dtype = each
        elif isinstance(each, str | torch.device):
            to_card = names_card(each)
    return move(tensor, to_card, dtype, kwargs.get("copy", False))


def create(func, args, kwargs, inputs):
    """Call a function that takes a `device`, such as torch.zeros."""
    to_card = names_card(kwargs["device"])
    result = func(*args, **kwargs | {"device": "cpu"})
    takes_data = func.__name__ in ("tensor", "as_tensor", "asarray")
    if takes_data and list(map(is_on_card, inputs)) != [to_card]:
        synchronize("a copy between host and card")
        result = result.clone()
    return put_on_card(result) if to_card else result


def compute(func, args, kwargs, inputs):
    """Call an ordinary function. Beside tensors on the card, it may only read host scalars."""
    name = func.__name__
    on_host = [tensor for tensor in inputs if not is_on_card(tensor)]
    is_in_place = name.endswith("_") and not name.endswith("__")
    if any(tensor.ndim for tensor in on_host) or (is_in_place and not is_on_card(inputs[0])):
        raise mixed_devices(name)
    if name in SYNCHRONIZING:
        synchronize(name)
    result = func(*args, **kwargs)
    for tensor in tensors_in(result):
        if not any(tensor.untyped_storage() is each.untyped_storage() for each in on_host):
            put_on_card(tensor)
    return result


def to_numpy(func, tensor, *args, force=False, **kwargs):
    if not force:
        raise TypeError("can't convert cuda:0 device type tensor to numpy. Use Tensor.cpu() first.")
    return move(tensor.detach(), False).numpy()


def copy_into(func, target, source, non_blocking=False):
    if is_on_card(target) != is_on_card(source):
        synchronize("a copy between host and card")
    return func(target, source)


def index_into(func, tensor, index, *value):
    """`tensor[index]`, or with a `value` the assignment. Indices may be on the host."""
    parts = index if isinstance(index, tuple) else (index,)
    if not is_on_card(tensor) and any(is_on_card(each) and each.ndim for each in tensors_in(parts)):
        raise mixed_devices("indexing")
    is_scatter = any(isinstance(part, list) or getattr(part, "ndim", 0) for part in parts)
    for source in tensors_in(value):
        if is_scatter and source.ndim and is_on_card(source) != is_on_card(tensor):
            raise mixed_devices("index_put_")
    result = func(tensor, index, *value)
    return put_on_card(result) if is_on_card(tensor) else result


def rounded_sqrt(func, tensor):
    """CUDA rounds a square root correctly, and torch on the CPU does not."""
    with np.errstate(invalid="ignore"):
        return put_on_card(torch.tensor(np.sqrt(tensor.numpy())))


def unpickle_on_card(tensor):
    return put_on_card(tensor.clone())


SPECIAL_CASES = {
    **dict.fromkeys(("numpy", "__array__"), to_numpy),
    **dict.fromkeys(("__getitem__", "__setitem__"), index_into),
    "copy_": copy_into,
    "sqrt": rounded_sqrt,
    "share_memory_": lambda func, tensor: tensor,
    "__reduce_ex__": lambda func, tensor, protocol: (unpickle_on_card, (tensor.clone(),)),
}


class TritonFunction:
    """Stands for a `triton.jit` function, which is called as `function[grid](*arguments)`."""

    def __init__(self, kernel):
        self.kernel = kernel

    def __getitem__(self, grid):
        from torchtd.engines.numba_engine import NumbaKernel

        assert type(grid[0]) is int and 0 < grid[0] < 2**31, grid
        program = self.kernel.program
        with unchecked():
            launch = NumbaKernel(program, self.kernel.n_envs, self.kernel.device).bound()

        def run(n_envs, per_warp, steps, *rest, **options):
            for argument in (n_envs, per_warp, steps, *rest):
                if isinstance(argument, torch.Tensor):
                    assert is_on_card(argument), "Triton was given a tensor on the host"
                else:
                    assert type(argument) is int and abs(argument) < 2**31, argument
            launch(steps, *rest[: len(program.ports)])

        return run


def as_graph(step, device):
    def replay():
        graph.is_capturing = True
        try:
            return step()
        finally:
            graph.is_capturing = False

    return replay


def arange_on_host(*args, device, arange=torch.arange, **kwargs):
    """In place of the one call in a torch engine's step that names a device."""
    return arange(*args, **kwargs)


def checked_at_first(launch):
    """A launch of the torch engine. Its steps all run one function, so a few show its faults."""
    left = CHECKED_STEPS

    def split_launch(steps=1, /, *tensors):
        nonlocal left
        checked = min(steps, left)
        left -= checked
        if checked:
            launch(checked, *tensors)
        if steps > checked:
            with unchecked(), mock.patch.object(torch, "arange", arange_on_host):
                launch(steps - checked, *tensors)

    return split_launch


def install():
    """From now on, torch and torchtd see one CUDA device in this thread."""
    os.environ.pop("TRITON_INTERPRET", None)
    from torchtd.engines import torch_engine, triton_engine

    for name, answer in CUDA_ANSWERS.items():
        setattr(torch.cuda, name, lambda *_, answer=answer, **__: answer)
    torch.cuda.device = contextlib.nullcontext
    bind = torch_engine.TorchKernel._bind
    torch_engine.TorchKernel._bind = lambda kernel: checked_at_first(bind(kernel))
    torch_engine._replayed = as_graph
    triton_engine.TritonKernel.function = property(TritonFunction)
    CudaRules().__enter__()


def serve(pipe):
    """Install the card, and answer each test's name with its result."""
    install()
    while True:
        pipe.send(run_test(pipe.recv()))


def run_test(test):
    """Run one test here. Returns "passed", "skipped" or "failed", and the details."""
    reports = []

    class Recorder:
        def pytest_runtest_logreport(self, report):
            reports.append(report)

    # The plugins that are left out would cost more than most tests do.
    flags = ["-q", "--tb=short", "--disable-plugin-autoload"]
    flags += ["-p", "no:cacheprovider", "-p", "no:unraisableexception"]
    with contextlib.redirect_stdout(io.StringIO()) as output:
        status = pytest.main([test, *flags], [Recorder()])
    if status != pytest.ExitCode.OK:
        return "failed", output.getvalue()
    reasons = [report.longrepr[2] for report in reports if report.skipped]
    return ("skipped", reasons[0]) if reasons else ("passed", "")
