"""How many wrong models verification catches, on models and faults that it was not tuned on.

    python -m tests.benchmarks.blind_faults seed DIR OUT [--seed N] [--models a,b]
    python -m tests.benchmarks.blind_faults judge DIR OUT [--jobs N] [--models a,b]

DIR holds the models and feeds of build_blind.py. `seed` puts one fault at a time into fnopt's unverified result, or in
a quarter of the tries into the original, and writes those that count to OUT, with manifest.json. A fault counts if
the model passes ONNX's checker and loads in ONNX Runtime, and one of the feeds then fails, changes an output's shape,
or moves an output by more than a thousandth of its largest magnitude (a twentieth for float16 and quantized models).
`judge` verifies each of them, and each unfaulted result, against the original. Verification never sees the feeds.
"""

import argparse
import json
import multiprocessing
import os
import random
import signal
from collections import Counter, defaultdict
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np
import onnx

import fnopt
from tests.benchmarks.fault_kinds import control_flow, decoding, large_sizes, local, spread
from tests.benchmarks.fault_kinds.editor import Editor, Subject, graphs_in
from tests.support import session

# Each family's faults, and how many of them to seed into each model that has places for them.
FAMILIES = {
    "control flow": (control_flow.FAULTS, 16),
    "large sizes": (large_sizes.FAULTS, 5),
    "cached decoding": (decoding.FAULTS, 12),
    "spread thinly": (spread.FAULTS, 4),
    "local": (local.FAULTS, 5),
}
UNFAULTED = "unfaulted"
ROUNDS = 8
SECONDS_TO_VERIFY = 1200
OUTCOMES = {"mismatch": "caught", "not_verifiable": "not verifiable", "verified": "verified"}


class GroundTruth:
    """The original's outputs on its feeds, in plain ONNX Runtime."""

    def __init__(self, path):
        files = sorted(path.parent.glob(f"{path.stem}.*.npz"), key=lambda file: int(file.suffixes[-2][1:]))
        self.feeds = [dict(np.load(file)) for file in files]
        runner = session(onnx.load(path))
        self.expected = [runner.run(None, feed) for feed in self.feeds]
        self.tolerance = 1 / 20 if path.stem.endswith(("-fp16", "-int8")) else 1 / 1000

    def effect(self, runner, index):
        """How feed `index` shows that a model is wrong: "fails", "shape", "values", or None if it does not."""
        try:
            actual = runner.run(None, self.feeds[index])
        except Exception:  # ONNX Runtime's errors share no other base class
            return "fails"
        pairs = list(zip(actual, self.expected[index], strict=True))
        if any(a.shape != e.shape for a, e in pairs):
            return "shape"
        close = (np.abs(a.astype(np.float64) - e).max() <= self.tolerance * np.abs(e).max() for a, e in pairs)
        return None if all(close) else "values"

    def is_small(self, index):
        """True if the feed has at most 4 rows, and no other axis is longer than both 16 and that of the first feed."""
        return all(
            size <= (max(16, first) if axis else 4)
            for name, array in self.feeds[index].items()
            for axis, (size, first) in enumerate(zip(array.shape, self.feeds[0][name].shape, strict=True))
        )

    def first_effect(self, runner):
        """The first feed that shows a fault and how it does, or None. Small feeds come before large ones."""
        for index in sorted(range(len(self.feeds)), key=lambda index: not self.is_small(index)):
            if effect := self.effect(runner, index):
                return index, effect
        return None


def seed_family(family, subjects, truth, rng, tried):
    """Yields models with a fault that counts. It takes the kinds of fault in turn, so that none crowds out the rest."""
    faults, wanted = FAMILIES[family]
    has_obvious_fault = False
    for fault in (fault for _ in range(ROUNDS) for fault in rng.sample(faults, len(faults))):
        base = "original" if rng.random() < 1 / 4 else "optimized"
        editor = Editor(subjects[base], nested=family == "control flow")
        try:
            description = fault(editor, rng)
        except IndexError:  # the model has no place for it
            continue
        if description in tried:
            continue
        tried.add(description)
        try:
            onnx.checker.check_model(editor.finish(), full_check=True)
            runner = session(editor.model)
        except Exception:  # a model that is invalid or does not load would be too easy to catch
            continue
        shown = truth.first_effect(runner)
        if not shown or (family == "large sizes" and truth.is_small(shown[0])):
            continue
        # A failure on the plainest input is easy to catch too, so a family gets at most one in each model.
        if shown == (0, "fails"):
            if has_obvious_fault:
                continue
            has_obvious_fault = True
        facts = {"kind": fault.__name__, "description": description, "base": base, "feed": shown[0], "effect": shown[1]}
        yield editor.model, facts
        if not (wanted := wanted - 1):
            return


def seed_model(path, seed):
    """Yields the unfaulted result and then each faulty model, with its entry for the manifest."""
    truth, original = GroundTruth(path), onnx.load(path)
    optimized = fnopt.optimize(path, verify=False, cache=False).to_proto()
    if shown := truth.first_effect(session(optimized)):
        raise SystemExit(f"fnopt's own result for {path} is wrong on feed {shown[0]} ({shown[1]}).")
    yield optimized, {"family": UNFAULTED, "description": "fnopt's own result"}
    subjects = {"original": Subject(original, truth.feeds), "optimized": Subject(optimized, truth.feeds)}
    applies = {
        "control flow": len(list(graphs_in(original.graph))) > 1,
        "cached decoding": decoding.FIRST_CACHE in truth.feeds[0],
    }
    tried = set()
    for family in FAMILIES:
        if applies.get(family, True):
            rng = random.Random(f"{seed} {path.stem} {family}")
            for model, facts in seed_family(family, subjects, truth, rng, tried):
                yield model, {"family": family} | facts


def seed(folder, out, names, number):
    out.mkdir(parents=True, exist_ok=True)
    manifest_path = out / "manifest.json"
    manifest = json.loads(manifest_path.read_text()) if names and manifest_path.exists() else []
    for name in names or sorted(path.stem for path in folder.glob("*.onnx")):
        entries = []
        for index, (model, entry) in enumerate(seed_model(folder / f"{name}.onnx", number)):
            entries.append({"file": f"{name}.{index}.onnx", "model": name} | entry)
            onnx.save(model, out / entries[-1]["file"])
        manifest = [entry for entry in manifest if entry["model"] != name] + entries
        manifest_path.write_text(json.dumps(manifest, indent=1))
        print(name, dict(Counter(entry["family"] for entry in entries[1:])), flush=True)
    print("all", dict(Counter(entry["family"] for entry in manifest)))


def verify(original, candidate):
    signal.alarm(SECONDS_TO_VERIFY)  # ends this process if a fault makes verification hang
    try:
        return OUTCOMES[fnopt.verify_models(original, candidate).outcome], ""
    except fnopt.VerificationError as error:
        if error.verification.inputs_path:
            os.remove(error.verification.inputs_path)
        return OUTCOMES[error.verification.outcome], error.verification.reason
    except Exception as error:
        return "error", repr(error)


def verify_in_own_process(original, candidate):
    """A crash then costs one verdict and not the run. It is reported as an error, never as a catch."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver")) as process:
        try:
            return process.submit(verify, original, candidate).result()
        except BrokenProcessPool:
            return "error", "The process crashed or ran out of time."


def judge(folder, out, names, jobs):
    entries = [e for e in json.loads((out / "manifest.json").read_text()) if not names or e["model"] in names]
    multiprocessing.set_forkserver_preload(["fnopt", "onnxruntime", "tests.support"])
    tallies = defaultdict(Counter)
    with ThreadPoolExecutor(jobs) as threads:
        verdicts = threads.map(lambda e: verify_in_own_process(folder / f"{e['model']}.onnx", out / e["file"]), entries)
        for entry, (outcome, reason) in zip(entries, verdicts, strict=True):
            tallies[entry["family"]][outcome] += 1
            if entry["family"] != UNFAULTED and outcome != "caught":
                print(f"missed ({outcome}): {entry['file']}, {entry['family']}: {entry['description']}", reason)
            elif entry["family"] == UNFAULTED and outcome != "verified":
                heading = "false alarm" if outcome == "caught" else f"unfaulted but {outcome}"
                print(f"{heading}: {entry['file']}", reason)
    unfaulted = tallies.pop(UNFAULTED)
    tallies["all"] = sum(tallies.values(), Counter())
    columns = (*OUTCOMES.values(), "error")
    print(f"\n{'':16}{'faults':>8}", *(f"{column:>15}" for column in columns))
    for family, tally in tallies.items():
        print(f"{family:16}{tally.total():8}", *(f"{tally[column]:15}" for column in columns))
    print(f"\nFalse alarms: {unfaulted['caught']} of {unfaulted.total()} unfaulted results;", end=" ")
    print(", ".join(f"{column}: {unfaulted[column]}" for column in columns[1:]))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("phase", choices=("seed", "judge"))
    parser.add_argument("folder", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--models", type=lambda names: names.split(","))
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--jobs", type=int, default=1)
    args = parser.parse_args()
    if args.phase == "seed":
        seed(args.folder, args.out, args.models, args.seed)
    else:
        judge(args.folder, args.out, args.models, args.jobs)


if __name__ == "__main__":
    main()
