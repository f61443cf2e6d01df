"""From LLVM IR to machine code.

LLVM cannot be interrupted, and a process that exits while a thread is in it crashes. So long IR is
compiled by a child process, which Ctrl-C can kill. The child runs this file, and must not
import torchtd, which is slow to load.
"""

import os
import sys
from subprocess import PIPE, Popen

import llvmlite.binding as llvm

_LONGEST_IN_PROCESS = 600_000  # characters of IR, which take about a second


def compile_here(source: str, machine: llvm.TargetMachine) -> bytes:
    """The object file for the IR in `source`."""
    module = llvm.parse_assembly(source)
    module.verify()
    options = llvm.PipelineTuningOptions(speed_level=2)
    options.loop_vectorization = options.loop_unrolling = False
    options.slp_vectorization = True  # joins the entries of a row in scalar code
    passes = llvm.create_pass_builder(machine, options)
    passes.getModulePassManager().run(module, passes)
    return machine.emit_object(module)


def compile_interruptibly(source: str) -> bytes:
    """The same, for this machine."""
    if len(source) <= _LONGEST_IN_PROCESS:
        return compile_here(source, this_machine())
    from torchtd.parallel import interruptibly

    command = [sys.executable, "-P", __file__]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))}
    child = Popen(command, stdin=PIPE, stdout=PIPE, stderr=PIPE, env=environment)
    try:
        machine_code, complaint = interruptibly(lambda: child.communicate(source.encode()))
    finally:
        child.kill()
    if child.returncode:
        reason = complaint.decode(errors="replace")
        raise RuntimeError(f"LLVM's process ended with status {child.returncode}. {reason}")
    return machine_code


def this_machine() -> llvm.TargetMachine:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    features = llvm.get_host_cpu_features()
    # With AVX-512's short vectors, LLVM 22 can read a mask from the wrong register.
    # https://github.com/llvm/llvm-project/issues/191304
    if "avx512vl" in features:
        features["avx512vl"] = False
    return llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(
        llvm.get_host_cpu_name(), features.flatten(), opt=2, jit=True
    )


if __name__ == "__main__":
    sys.stdout.buffer.write(compile_here(sys.stdin.buffer.read().decode(), this_machine()))
