"""Checks every real template, prints the shares that pass, and lists the rest."""

import argparse
import io
import os
import sys
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stdout

from corpus.cases import HISTORIES, TURNS
from corpus.check import check
from corpus.sources import templates

LEAST_SHARE = 0.9

# A template counts in a group if it can write any of the group's cases, and must pass them all.
GROUPS = {
    "calls": [name for name, turn in TURNS.items() if turn.calls and not turn.thought],
    "thoughts": [name for name, turn in TURNS.items() if turn.thought],
    "plain answers": ["text"],
    "histories": list(HISTORIES),
}


def check_quietly(source):
    with redirect_stdout(io.StringIO()):  # the router's log
        return check(source)


def report(group, results, verbose):
    """Lists a group's failing templates, and returns how many pass of how many."""
    passed = total = 0
    for name, outcomes in results.items():
        outcomes = [outcome for outcome in outcomes if outcome.case in GROUPS[group]]
        failed = [outcome for outcome in outcomes if outcome.fault]
        total += bool(outcomes)
        passed += bool(outcomes) and not failed
        if verbose:
            for case, markers, fault, detail in outcomes:
                print(f"{name}: {case}, {markers} markers: {fault or 'ok'}\n    {detail!r}")
        elif failed:
            case, markers, fault, _ = failed[0]
            count = f"{len(failed)} of {len(outcomes)} fail"
            print(f"{group}: {name} ({count}): {case}, {markers} markers: {fault[:200]}")
    return passed, total


def main():
    parser = argparse.ArgumentParser(prog="make check-templates ARGS=", description=__doc__)
    parser.add_argument("names", nargs="*", help="check only templates whose names contain one")
    parser.add_argument("-v", "--verbose", action="store_true", help="print each script and prompt")
    args = parser.parse_args()
    sources = {
        name: source
        for name, source in templates().items()
        if any(part.lower() in name.lower() for part in args.names or [""])
    }
    if not sources:
        parser.error(f"no template's name contains any of {args.names}")

    with ProcessPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        results = dict(zip(sources, pool.map(check_quietly, sources.values()), strict=True))
    counts = {group: report(group, results, args.verbose) for group in GROUPS}

    unusable = [name for name, outcomes in results.items() if not outcomes]
    print(f"\nOf {len(sources)} templates, transformers renders no chat with: {unusable}")
    for group, (passed, total) in counts.items():
        if total:
            print(f"{group}: {passed} of {total} ({passed / total:.1%})")
    if any(passed < LEAST_SHARE * total for passed, total in counts.values()):
        sys.exit(f"Fewer than {LEAST_SHARE:.0%} pass")


if __name__ == "__main__":
    main()
