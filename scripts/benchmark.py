#!/usr/bin/env python3
"""Measure torchtd beside its rivals, and print Markdown tables. See docs/performance.md."""

import argparse
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT))

from benchmarks.measure import Bench  # noqa: E402
from benchmarks.sections import CPU_ONLY, SECTIONS  # noqa: E402


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--only", nargs="+", choices=SECTIONS, help="these tables alone")
    parser.add_argument("--quick", action="store_true", help="the headline, at a fifth the steps")
    parser.add_argument("--test", action="store_true", help="run the tests marked cuda first")
    args = parser.parse_args()
    if args.test:
        subprocess.run([sys.executable, "-m", "pytest", "-qm", "cuda"], cwd=ROOT, check=True)
    bench = Bench(args.device, args.quick)
    everything = [name for name in SECTIONS if args.device == "cpu" or name not in CPU_ONLY]
    for name in args.only or (["headline"] if args.quick else everything):
        bench.table(SECTIONS[name].__doc__ or name, SECTIONS[name](bench))


if __name__ == "__main__":
    main()
