"""`make chaos` and `make soak`. A seed fixes the faults and clients' choices, not the timing."""

import argparse
from collections import Counter

from chaos.conductor import conducting
from chaos.soak import soak

FAULTS_PER_AUDIT = 250


def main():
    parser = argparse.ArgumentParser(prog="chaos", description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--faults", type=int, default=0, help="on the clients of one daemon")
    parser.add_argument("--daemon-kills", type=int, default=0)
    parser.add_argument("--soak-seconds", type=float, default=0)
    parser.add_argument("--cuda", action="store_true", help="also keep data on a GPU")
    options = parser.parse_args()
    devices = ("cpu", "cuda") if options.cuda else ("cpu",)

    with conducting(devices, options.seed) as conductor:
        for done in range(0, options.faults, FAULTS_PER_AUDIT):
            conductor.begin()
            for _ in range(min(FAULTS_PER_AUDIT, options.faults - done)):
                conductor.strike()
            conductor.finish()
            print(
                f"audited after {min(done + FAULTS_PER_AUDIT, options.faults)} faults", flush=True
            )
        if options.soak_seconds:
            soak(conductor, options.soak_seconds)
    counts = Counter(conductor.counts)

    for kill in range(options.daemon_kills):
        with conducting(devices, options.seed + 1 + kill) as conductor:
            conductor.begin()
            for _ in range(5):
                conductor.strike()
            conductor.kill_daemon()
        counts["daemon kills"] += conductor.counts["daemon kills"]
    print("passed:", ", ".join(f"{count} {kind}" for kind, count in sorted(counts.items())))


main()
