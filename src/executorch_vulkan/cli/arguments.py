"""Arguments that several commands share."""

import argparse
import math
from pathlib import Path


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive integer")
    return int(text)


def unsigned(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number")
    return int(text)


def tolerance(text: str) -> float:
    if not 0 <= float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"{text!r} is not a finite number of at least 0")
    return float(text)


def add_model(parser: argparse.ArgumentParser, optional: bool = False, kind: str = "a .pte file") -> None:
    """What to run, and on what data."""
    parser.add_argument("model", type=Path, nargs="?" if optional else None, help=kind)
    parser.add_argument(
        "inputs",
        type=Path,
        nargs="*",
        default=[],
        help=".npy or .npz files, in order (default: random, at the largest shapes)",
    )
    parser.add_argument("--method", help="default: forward, or the only one")
    parser.add_argument(
        "--data", type=Path, action="append", default=[], metavar="FILE", help="a .ptd file of weights; may be repeated"
    )


def add_adb(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("Android")
    group.add_argument(
        "--adb", nargs="?", const="", metavar="SERIAL", help="work on a phone: this one, or the only one connected"
    )
    group.add_argument("--runner", type=Path, metavar="FILE", help="the runner, built for the phone")


def add_device(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", help="an index or part of a name, as `devices` lists them (default: the best)")
    parser.add_argument(
        "--option",
        action="append",
        default=[],
        metavar="NAME=VALUE",
        help="a runtime option, such as plan=buffer or validate=1; may be repeated",
    )
    add_adb(parser)


def add_tuning(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--tuning", type=Path, metavar="FILE", help="a file that `tune` wrote")
