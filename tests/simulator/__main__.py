import argparse
import gc
import multiprocessing
import os
import sys
from collections import Counter

from tests import simulator
from tests.simulator.world import World


def outcome_of(seed):
    try:
        return seed, World(seed).run().counts, None
    except Exception as error:
        return seed, Counter(), f"{type(error).__name__}: {error}"


def replay(seed):
    world = World(seed)
    print(world.config, world.settings.model_dump(exclude_defaults=True), sep="\n")
    try:
        world.run()
    finally:
        print(*world.trace, sep="\n")
    print(f"Seed {seed} passes.")


def main():
    parser = argparse.ArgumentParser(
        "python -m tests.simulator",
        description=simulator.__doc__,
        formatter_class=argparse.RawTextHelpFormatter,
    )
    parser.add_argument("--seed", type=int, help="replay this one")
    parser.add_argument("--seeds", type=int, default=1000, help="how many to check")
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    arguments = parser.parse_args()
    if arguments.seed is not None:
        return replay(arguments.seed)
    gc.freeze()
    totals = Counter()
    num_failed = 0
    with multiprocessing.get_context("fork").Pool(arguments.jobs) as pool:
        seeds = range(arguments.first, arguments.first + arguments.seeds)
        for done, (seed, counts, problem) in enumerate(pool.imap_unordered(outcome_of, seeds, 50), 1):
            totals += counts
            if problem:
                num_failed += 1
                print(f"--seed {seed}: {problem}", flush=True)
            if done % 10_000 == 0:
                print(f"{done:,} seeds, {num_failed} failed", flush=True)
    print(", ".join(f"{name} {count:,}" for name, count in sorted(totals.items())))
    print(f"{arguments.seeds - num_failed:,} of {arguments.seeds:,} seeds pass")
    return 1 if num_failed else 0


if __name__ == "__main__":
    sys.exit(main())
