"""The command's options."""

import argparse
import os
import re
from collections.abc import Callable, Iterable
from pathlib import Path

from .cases import ELEMENT_BYTES, WORKLOADS
from .peers import PEERS
from .sweep import ROUTES


def _size(text: str) -> int:
    match = re.fullmatch(r"(\d+(?:\.\d+)?)([KMG]?)B?", text.upper())
    if not match:
        raise argparse.ArgumentTypeError("expected a size such as 500KB, 32MB or 1GB")
    return int(float(match[1]) * {"": 1, "K": 1e3, "M": 1e6, "G": 1e9}[match[2]])


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError("expected a whole number from 1")
    return int(text)


def _some_of(choices: list[str]) -> Callable[[str], list[str]]:
    def parse(text: str) -> list[str]:
        names = list(dict.fromkeys(text.split(",")))
        if not set(names) <= set(choices):
            raise argparse.ArgumentTypeError(f"expected some of {','.join(choices)}")
        return names

    return parse


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="scripts/compare",
        description="Time gpunorm beside its peers, or sweep it over random shapes.",
        allow_abbrev=False,
    )
    add = parser.add_argument

    def add_number(name: str, default: int, text: str) -> None:
        add(name, type=_positive, default=default, metavar="N", help=f"{text} [{default}]")

    def add_filter(name: str, choices: Iterable[str], text: str = "") -> None:
        names = list(choices)
        add(name, type=_some_of(names), metavar="A,B", help=f"{text}some of {', '.join(names)}")

    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    add("mode", nargs="?", choices=("peers", "sweep"), default="peers")
    add("--device", choices=("gpu", "cpu"), default="gpu", help="gpu includes software adapters")
    add("--output", type=Path, metavar="FOLDER", help="[target/compare/MODE-DEVICE]")
    add("--gpunorm", type=Path, metavar="PATH", help="time this binary, and do not build one")
    add("--no-setup", action="store_true", help="install and build nothing")
    add("--setup-only", action="store_true", help="install and build, and time nothing")
    add("--max-bytes", type=_size, default="1GB", metavar="SIZE", help="largest tensor [1GB]")
    add_number("--budget", 450, "seconds after setup; what is left then is listed as not reached")
    add_number("--patience", 60, "seconds that one library may spend on one step of a case")
    add_number("--rounds", 7, "take the median of this many timings")
    add_number("--threads", cores or 1, "CPU threads, for every library")
    add_filter("--dtypes", ELEMENT_BYTES)
    add_filter("--layouts", ("nchw", "nhwc"), "peers: ")
    add_filter("--workloads", (case.name for case in WORKLOADS), "peers: ")
    add_filter("--peers", (peer.name for peer in PEERS), "peers: ")
    add("--backward", action="store_true", help="peers: also the workloads' backward passes")
    add("--random", action="store_true", help="peers: random shapes, forward and backward")
    add_filter("--routes", ROUTES, "sweep: ")
    add_number("--count", 84, "how many random shapes")
    add_number("--seed", 1, "picks the random shapes")
    options = parser.parse_args()
    if options.device == "cpu" and {"buffers", "tuner"} & set(options.routes or []):
        parser.error("--routes: the CPU has no buffers and no tuner")
    return options
