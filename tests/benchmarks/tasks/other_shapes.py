"""Time and score the tuned models at a quarter and at four times the batch and the length of their samples.

    python other_shapes.py DIR [TASK ...]

Run compare.py with the tool fnopt-tune first. Longer inputs repeat the real ones, and shorter ones are cut from them.
"""

import json
import sys
import time
from pathlib import Path

import numpy as np
from compare import FLOOR, agreement, feeds_of, runner

LONGEST_TEXT = 512
FEEDS = {0.25: 16, 4: 3}


def scaled(array, factor, axis):
    return array.take(np.arange(max(int(array.shape[axis] * factor), 1)), axis, mode="wrap")


def other_batch(feed, factor):
    return {name: scaled(array, factor, 0) for name, array in feed.items()}


def other_length(feed, factor):
    if "position_ids" in feed:  # a decoding step, whose cache grows
        feed = {name: scaled(array, factor, 2) if array.ndim == 4 else array for name, array in feed.items()}
        past = feed["past.0.keys"].shape[2]
        return feed | {"attention_mask": np.ones((1, past + 1), np.int64), "position_ids": np.array([[past]])}
    if "attention_mask" not in feed:
        return {name: scaled(array, factor, 1) if array.ndim == 2 else array for name, array in feed.items()}
    real = feed["attention_mask"] == 1
    rows = {
        name: [scaled(r[m], factor, 0)[:LONGEST_TEXT] for r, m in zip(a, real, strict=True)] for name, a in feed.items()
    }
    longest = max(map(len, rows["attention_mask"]))
    return {name: np.array([np.pad(row, (0, longest - len(row))) for row in each]) for name, each in rows.items()}


def no_padding(feed, _):
    shortest = feed["attention_mask"].sum(1).min() if "position_ids" not in feed and "attention_mask" in feed else None
    return {name: array[:, :shortest] for name, array in feed.items()}


def best_seconds(run, feed):
    time.sleep(0.1)  # The other session's threads spin for a while.
    times = []
    while len(times) < 2 or sum(times) < 0.3:
        start = time.perf_counter()
        run(feed)
        times.append(time.perf_counter() - start)
    return min(times)


def main(folder, *names):
    cases = [(change, factor) for change in (other_batch, other_length) for factor in FEEDS] + [(no_padding, 4)]
    for task in [Path(folder, name) for name in names] or sorted(p.parent for p in Path(folder).glob("*/task.json")):
        kind, tuned, given = (
            json.loads((task / "task.json").read_text())["output"],
            task / "out/fnopt-tune",
            feeds_of(task),
        )
        runners = runner(task), runner(tuned)
        for change, factor in cases:
            feeds = [change(feed, factor) for feed in given[: FEEDS[factor]]]
            if all(np.shape(feeds[0][name]) == array.shape for name, array in given[0].items()):
                continue
            score = agreement(*runners, feeds, kind)["quality"]
            before, after = (best_seconds(run, feeds[0]) for run in runners)
            verdict = "holds" if score >= FLOOR[kind] else "lost"
            print(
                f"{task.name:16}{change.__name__:13}{factor:5}{before / after:6.2f}x  {score:.4f} {verdict}", flush=True
            )


if __name__ == "__main__":
    main(*sys.argv[1:])
