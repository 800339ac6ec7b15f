"""Optimize and verify random graphs, and list each that is not verified. The rules' own tests show them to be right.

python -m tests.benchmarks.false_alarms [--start SEED] [--count N] [--show]
"""

import argparse
import itertools
import random
import re
import sys
from collections import Counter

import onnx

import fnopt
from tests.passes.standard.fuzz.graphs import random_graph
from tests.passes.standard.fuzz.test_random_graphs import accepted_feeds


def runnable_graphs(start):
    for seed in itertools.count(start):
        builder, model, outputs = random_graph(random.Random(seed))
        if outputs and accepted_feeds(builder, model):
            yield seed, model


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--start", type=int, default=0)
    parser.add_argument("--count", type=int, default=5000)
    parser.add_argument("--show", action="store_true", help="Print each graph that is listed, and its result.")
    args = parser.parse_args()
    outcomes = Counter()
    for seed, model in itertools.islice(runnable_graphs(args.start), args.count):
        try:
            verification = fnopt.optimize(model, cache=False).report.verification
        except fnopt.VerificationError as error:
            verification = error.verification
        is_empty = re.match("the outputs are empty or not finite", verification.reason)
        outcomes["nothing to compare" if is_empty else verification.outcome] += 1
        if verification.outcome != "verified" and not is_empty:
            print(f"seed {seed}: {verification.outcome}: {verification.reason}", flush=True)
            if args.show:
                result = fnopt.optimize(model, cache=False, verify=False).to_proto()
                print(onnx.printer.to_text(model), onnx.printer.to_text(result), verification.feed, sep="\n")
    print(dict(outcomes))
    sys.exit(bool(outcomes["mismatch"]))


if __name__ == "__main__":
    main()
