"""The kernels build for machines that the tests may not have, and the cache is safe."""

import os
import subprocess
import sys

import llvmlite.binding as llvm
import pytest
import torch
from support import CASES, assert_same_learning, random_mdp

import torchtd
from torchtd.engines import numba_engine
from torchtd.engines.llvm_compiler import compile_here
from torchtd.envs.resolve import env_of
from torchtd.training.plan import make_plan
from torchtd.training.trainer import Trainer

LARGER = {"pole": ("sarsa", {}, "CartPole-v1"), "many": ("q_learning", {}, {"actions": 513})}


def kernel_of(case):
    algo, own, model = (CASES | LARGER)[case]
    env = model if isinstance(model, str) else random_mdp(**model)
    settings = torchtd.Settings(algo=algo, env=env, n_envs=64, device="cpu", **own)
    return Trainer([make_plan(settings, env_of(settings))]).envs.kernel


def compile_for_sm_90(case):
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource
    from triton.runtime.jit import mangle_type

    from torchtd.engines.triton_engine import OPTIONS, TritonKernel

    kernel = TritonKernel(kernel_of(case).program, 64, torch.device("cpu"))
    arguments = 64, 32, 2, *kernel.program.tensors(), *[9] * len(kernel.program.tables)
    signature = dict(zip(kernel.function.arg_names, map(mangle_type, arguments), strict=True))
    source = ASTSource(kernel.function, signature)
    return triton.compile(source, GPUTarget("cuda", 90, 32), OPTIONS).asm


def test_the_triton_kernels_compile_for_sm_90_with_exact_arithmetic():
    pytest.importorskip("triton")
    script = """
from test_compiling import compile_for_sm_90
for case in ["q_learning", "softmax", "visits", "searched", "sarsa_lambda", "tree_backup", "mc",
             "pole", "many"]:
    built = compile_for_sm_90(case)
    assert built["cubin"] and ".target sm_90" in built["ptx"]
    assert not any(op in built["ptx"] for op in ("fma.", ".approx", "div.full", ".ftz")), case
"""
    # In a process of its own, because this one may have Triton set to interpret.
    here = os.path.dirname(__file__)
    paths = os.pathsep.join([here, os.path.dirname(here), *sys.path])
    env = os.environ | {"TRITON_INTERPRET": "0", "PYTHONPATH": paths}
    subprocess.run([sys.executable, "-c", script], env=env, check=True)


@pytest.mark.parametrize("case", ["double_q", "sarsa_lambda", "visits"])
def test_the_cpu_kernel_compiles_for_arm(case):
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    arm = llvm.Target.from_triple("aarch64-unknown-linux-gnu").create_target_machine("neoverse-n1")
    code = compile_here(numba_engine.source_for(kernel_of(case).program, 16, 32, arm), arm)
    assert code[:4] == b"\x7fELF" and code[18] == 0xB7  # ELF's number for AArch64


@pytest.mark.skipif(not llvm.get_host_cpu_features().get("avx2"), reason="needs an x86 CPU")
@pytest.mark.parametrize(("cpu", "lanes"), [("haswell", 16), ("x86-64", 8)])
def test_older_cpus_give_the_same_bits(cpu, lanes, monkeypatch, tmp_path):
    settings = {"n_envs": 45, "episodes": 200, "device": "cpu", "alpha": "exp:0.5:0.1"}
    native = [torchtd.train(algo, **settings) for algo in ("double_q", "sarsa_lambda")]
    target = llvm.Target.from_triple(llvm.get_process_triple())
    older = lambda: target.create_target_machine(cpu, jit=True)  # noqa: E731
    monkeypatch.setattr(numba_engine, "this_machine", older)
    monkeypatch.setattr(numba_engine, "compile_interruptibly", lambda ir: compile_here(ir, older()))
    monkeypatch.setattr(numba_engine, "lanes_for", lambda *_: lanes)
    monkeypatch.setattr(numba_engine, "_toolchain", lambda: cpu.encode())
    monkeypatch.setattr(numba_engine, "_compiled", {})
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    for run in native:
        assert_same_learning(torchtd.train(run.settings.algo, **settings), run)


def test_64_bit_offsets_give_the_same_bits(monkeypatch):
    narrow = torchtd.train(n_envs=40, steps=3000, device="cpu")
    monkeypatch.setattr(numba_engine, "MOST_NARROW_OFFSET", 0)
    assert_same_learning(torchtd.train(n_envs=40, steps=3000, device="cpu"), narrow)


def test_new_values_of_settings_compile_nothing(monkeypatch):
    torchtd.train("sarsa_lambda", n_envs=300, episodes=10, device="cpu")
    monkeypatch.setattr(numba_engine, "_load", None)
    changed = {"alpha": 0.37, "gamma": 1.0, "lam": 0.0, "epsilon": "linear:1:0.5:0.5", "seed": 9}
    run = torchtd.train("sarsa_lambda", n_envs=333, episodes=23, init=1, device="cpu", **changed)
    assert run.finished


@pytest.mark.parametrize("fault", ["damaged", "unwritable"])
def test_a_bad_cache_is_survived(fault, monkeypatch, tmp_path):
    def train():
        monkeypatch.setattr(numba_engine, "_compiled", {})
        return torchtd.train(n_envs=8, steps=100, device="cpu")

    monkeypatch.setattr(numba_engine.platformdirs, "user_cache_path", lambda _: tmp_path / "cache")
    first = train()
    (cached,) = (tmp_path / "cache").iterdir()
    if fault == "damaged":
        cached.write_bytes(cached.read_bytes()[:-100] + bytes(100))
    else:
        cached.unlink()
        cached.parent.rmdir()
        cached.parent.touch()
    assert_same_learning(train(), first)


def test_the_cache_key_follows_the_source_of_the_engines_and_the_vocabulary(monkeypatch, tmp_path):
    assert {folder.name for folder in numba_engine._SOURCES} == {"engines", "ops"}
    monkeypatch.setattr(numba_engine, "_SOURCES", [tmp_path])
    (tmp_path / "deep").mkdir()
    keys = set()
    for text in ("before", "after"):
        (tmp_path / "deep" / "module.py").write_text(text)
        keys.add(numba_engine._toolchain.__wrapped__())
    assert len(keys) == 2


@pytest.mark.parametrize(
    ("form", "expected"),
    [
        ("program", "= constant 0.375"),
        ("numba", "0x3fd8000000000000"),
        ("triton", "1052770304"),
        ("torch", ".take("),
    ],
)
@pytest.mark.parametrize("model", ["auto", "never"])
def test_a_rule_can_be_read_as_a_program_and_as_code(form, expected, model):
    assert expected in torchtd.listing(
        lambda q, t: 0.375 * t.reward, "FrozenLake-v1", form, model=model
    )
