"""Measure training on batched simulators, and print the results as Markdown.

The race against Stable-Baselines3 is `python -m benchmarks.speed ppo_batched`.
"""

import argparse

from . import learning, memory, pong, share, tensors

PARTS = {
    "share": share,
    "learning": learning,
    "pong": pong,
    "memory": memory,
    "tensors": tensors,
}


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.batched", description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {[*PARTS]}; by default all")
    parser.add_argument("--seeds", type=int, nargs="+", default=range(5), help="for learning")
    parser.add_argument("--device", default="cpu", help="for tensors: cpu, cuda or mps")
    options = parser.parse_args()
    if unknown := set(options.parts) - PARTS.keys():
        parser.error(f"there is no part {sorted(unknown)}; choose from {[*PARTS]}")
    for name in options.parts or PARTS:
        print(f"\n{PARTS[name].__doc__}\n", flush=True)
        for place, cells in enumerate(PARTS[name].table(options)):
            print("|", " | ".join(cells), "|", flush=True)
            if not place:
                print("|---" * len(cells) + "|", flush=True)


if __name__ == "__main__":
    main()
