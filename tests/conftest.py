import dataclasses
import functools
import gc
import importlib.util
import multiprocessing
import os
import signal

import pytest
import stand_in_card
import torch

# Triton reads this when it is imported. Without a GPU, its kernels run in its interpreter.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
os.environ.setdefault("SDL_VIDEODRIVER", "dummy")
# A shell's background jobs ignore Ctrl-C, for which the tests of interrupts would wait for ever.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session", autouse=True)
def without_idle_work():
    """Compiling makes many small objects, for which the collector would walk torch's each time."""
    gc.freeze()
    gc.set_threshold(50_000)
    if "TRITON_INTERPRET" in os.environ and importlib.util.find_spec("triton"):
        from triton.runtime.interpreter import interpreter_builder as builder

        # Its overflow checks take a third of its time, and report nothing outside debug mode.
        builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)


def pytest_collection_modifyitems(config, items):
    """Without a GPU, each test marked `cuda` is sent to a process that has the stand-in card."""
    if torch.cuda.is_available():
        return
    card = CardProcess()
    config.add_cleanup(card.stop)
    for item in items:
        if not item.get_closest_marker("cuda"):
            continue
        if importlib.util.find_spec("triton"):
            item.runtest = functools.partial(card.run, f"{config.rootpath}/{item.nodeid}")
        else:
            item.add_marker(pytest.mark.skip(reason="the stand-in card needs Triton"))


class CardProcess:
    """Starts on first use. A pool would leave threads here, which torchtd's probes take note of."""

    process = None

    def run(self, test):
        if not (self.process and self.process.is_alive()):
            spawn = multiprocessing.get_context("spawn")
            self.pipe, far_end = spawn.Pipe()
            self.process = spawn.Process(target=stand_in_card.serve, args=[far_end])
            self.process.start()
            far_end.close()
        self.pipe.send(test)
        outcome, details = self.pipe.recv()
        if outcome == "skipped":
            pytest.skip(details)
        if outcome == "failed":
            pytest.fail(f"On the stand-in card:\n{details}", pytrace=False)

    def stop(self):
        if self.process:
            self.process.kill()
            self.process.join()
