"""Write a page of curves, comparisons and pictures for runs and sweeps."""

import argparse

import torchtd


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folders", nargs="+", metavar="FOLDER", help="runs and sweeps")
    parser.add_argument("--out", metavar="DIR", help="default: report/ inside the first folder")


def run(args: argparse.Namespace) -> None:
    page = torchtd.report(*args.folders, out=args.out)
    print(f"Open {page}. Its figures and numbers are beside it.")
