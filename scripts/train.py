#!/usr/bin/env python3
"""`torchtd train`, from a clone."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from torchtd.cli import main

main(["train", *sys.argv[1:]])
