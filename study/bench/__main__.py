"""python -m study.bench [NAME ...] [--text FILE]. With no name, every step against its peer."""

import argparse
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch

from study.bench import beats, controls, designs, peers, scale
from study.decoders import machine


def main() -> None:
    parser = argparse.ArgumentParser("python -m study.bench")
    parser.add_argument("names", nargs="*")
    parser.add_argument("--text", type=Path, help="for the controls (default: the stories)")
    args = parser.parse_args()
    others: dict[str, Callable[[], str]] = {
        "look-alikes": partial(controls.look_alikes, args.text),
        "false-alarms": partial(controls.false_alarms, args.text),
        "power": partial(controls.power, args.text),
        "comparisons": partial(controls.comparisons, args.text),
        "ladder": partial(controls.cost, args.text),
        "designs": designs.design_alone,
        "null-studies": designs.null_studies,
        "montages": scale.montages,
        "analyse": scale.analyses,
        "markers": beats.outcomes,
        "fit": scale.paper_fit,
        "8b": scale.memory_8b,
    }
    with_peers = list(dict.fromkeys(case.name for case in peers.CASES))
    for name in set(args.names) - {*with_peers, *others}:
        parser.error(f"there is no {name}; choose from {', '.join([*with_peers, *others])}")

    processor = torch.cpu.get_capabilities()["cpu_name"]
    print(f"{processor}; {machine.choose()}; torch {torch.__version__}\n")
    timed = [name for name in args.names or with_peers if name in with_peers]
    if timed:
        print(peers.compare(timed) + "\n", flush=True)
    for name in args.names:
        if name in others:
            print(others[name]() + "\n", flush=True)


if __name__ == "__main__":
    main()
