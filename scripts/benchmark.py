#!/usr/bin/env python3
"""Measure torchtd beside its rivals, and print Markdown tables. See docs/performance.md."""

import argparse
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT))

from benchmarks import extracting, fitting, kernels, learning, simulating, solving, stepping  # noqa: E402
from benchmarks.measure import Bench  # noqa: E402

ON_ANY_DEVICE = (
    *(learning.headline, learning.algorithms, learning.planning, learning.envs, learning.sizes),
    *(learning.memory_alone, learning.ways, learning.overheads, simulating.simulators),
    *(kernels.outcomes, kernels.compiling, kernels.own_loop, solving.final_scores),
)
ON_THE_CPU = (
    *(learning.scaling, stepping.stepping, stepping.vector_envs),
    *(extracting.extracting, extracting.extracted_training),
    *(solving.small_models, solving.against_quantecon, solving.large_maps),
    solving.average_reward,
    *(fitting.fit_files, fitting.fit_sizes, fitting.honest_control, fitting.honest_evaluation),
)
TABLES = {table.__name__: table for table in ON_ANY_DEVICE + ON_THE_CPU}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--only", nargs="+", choices=TABLES, help="these tables alone")
    parser.add_argument("--quick", action="store_true", help="the headline, at a fifth the steps")
    parser.add_argument("--test", action="store_true", help="run the tests marked cuda first")
    args = parser.parse_args()
    if args.test:
        subprocess.run([sys.executable, "-m", "pytest", "-qm", "cuda"], cwd=ROOT, check=True)
    bench = Bench(args.device, args.quick)
    everything = [name for name in TABLES if args.device == "cpu" or TABLES[name] in ON_ANY_DEVICE]
    for name in args.only or (["headline"] if args.quick else everything):
        bench.table(TABLES[name].__doc__ or name, TABLES[name](bench))


if __name__ == "__main__":
    main()
