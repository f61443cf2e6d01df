"""Watch a trained policy act, in the terminal or as a GIF."""

import argparse
import os

import torchtd
from torchtd.cli import flags

EXAMPLES = """\
torchtd play runs/taxi
torchtd play runs/taxi --gif taxi.gif --episodes 3
torchtd play runs/inventory --env inventory.py:Inventory
"""
_ENDINGS = {
    "terminated": "finished",
    "truncated": "reached the time limit",
    "loops": "was stopped, because the policy goes round in a loop,",
    "cut short": "was stopped by --max-steps",
}


def configure(parser: argparse.ArgumentParser) -> None:
    parser.argument_default = argparse.SUPPRESS
    parser.add_argument(
        "folder", metavar="FOLDER", help="a run; with --env, also a fit or a policy's file"
    )
    parser.add_argument("--gif", metavar="FILE", help="write a new GIF from the env's own renderer")
    parser.add_argument("--episodes", type=int, metavar="N", help="how many (default: 1)")
    parser.add_argument("--learner", type=int, metavar="I", help="whose (default: the best one's)")
    parser.add_argument("--seed", type=int, metavar="S", help="for the env (default: 0)")
    parser.add_argument("--max-steps", type=int, metavar="N", help="an episode's (default: 500)")
    parser.add_argument("--env", help="file.py:Name or module:Name, for an env of your own")


def run(args: argparse.Namespace) -> None:
    from torchtd.play import play

    given = dict(vars(args))
    source = given.pop("folder")
    trained = flags.read_table(source) if os.path.isfile(source) else torchtd.load(source)
    if isinstance(trained, torchtd.Study):
        raise torchtd.UsageError(
            f"{trained.folder} holds a sweep. Name a run inside it, like {trained.runs[0].folder}."
        )
    for driver in ("SDL_VIDEODRIVER", "SDL_AUDIODRIVER"):  # pygame needs no screen to draw a GIF
        os.environ.setdefault(driver, "dummy")
    for end in play(trained, **given):
        print(
            f"Episode {end.episode} {_ENDINGS[str(end.ending)]} at step {end.steps}, with a "
            f"return of {end.episode_return:g}."
        )
    if "gif" in given:
        print(f"Saved {given['gif']}.")
