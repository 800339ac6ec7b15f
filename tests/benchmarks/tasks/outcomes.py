"""Check tuned models by what comes of them: generated text, transcripts, and a detector's boxes.

    python outcomes.py DIR DETECTOR.onnx

Run compare.py with the tool fnopt-tune first. DETECTOR is the text detector from the `rapidocr` wheel. It is tuned
here, on pages that are drawn from the fortunes in DIR.
Needs: fnopt, pillow, scipy.
"""

import difflib
import os
import sys
import tempfile
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np
import onnxruntime as ort
from PIL import Image, ImageDraw, ImageFont
from scipy import ndimage

import fnopt

NEW_TOKENS, PROMPTS = 50, 8
BLANK, SPACE = 0, 4
PAGES, SIDE = 32, 320


def sessions(task):
    return [ort.InferenceSession(path) for path in (task / "model.onnx", task / "out/fnopt-tune/model.onnx")]


def test_feeds(task):
    return [dict(np.load(path)) for path in sorted(task.glob("test/*.npz"))]


def generate(session, feed, forced=None):
    """Return the greedy choice at each step, through the model's own cache. `forced` tokens are fed in their place."""
    names, chosen = [output.name.replace("present", "past") for output in session.get_outputs()], []
    for step in range(NEW_TOKENS):
        logits, *cache = session.run(None, feed)
        chosen.append(int(logits[0, -1].argmax()))
        feed = dict(zip(names[1:], cache, strict=True)) | {
            "input_ids": np.array([[(forced or chosen)[step]]]),
            "attention_mask": np.pad(feed["attention_mask"], ((0, 0), (0, 1)), constant_values=1),
            "position_ids": feed["position_ids"] + 1,
        }
    return chosen


def check_decoder(task):
    (original, tuned), same, lengths = sessions(task), [], []
    for feed in test_feeds(task)[:PROMPTS]:
        expected = generate(original, feed)
        same.append(np.equal(generate(tuned, feed, expected), expected))
        lengths.append(int(np.append(same[-1], False).argmin()))
    halves = [f"{np.mean(part):.1%}" for part in np.split(np.array(same), 2, axis=1)]
    print(f"decoder: the same token at {np.mean(same):.1%} of the steps (by half: {halves}); identical for {lengths}")


def words(logits):
    labels = logits[0].argmax(-1)
    letters = [label for label, before in zip(labels, [None, *labels], strict=False) if label not in (BLANK, before)]
    return "".join(" " if label == SPACE else chr(65 + label) for label in letters).split()


def check_transcripts(task):
    both = sessions(task)
    pairs = [[words(session.run(None, feed)[0]) for session in both] for feed in test_feeds(task)]
    kept = sum(block.size for pair in pairs for block in difflib.SequenceMatcher(None, *pair).get_matching_blocks())
    total, identical = sum(len(first) for first, _ in pairs), sum(first == second for first, second in pairs)
    print(f"transcripts: {identical} of {len(pairs)} identical; {kept} of {total} words kept")


def page(lines, rng):
    image = Image.new("RGB", (SIDE, SIDE), tuple(rng.integers(150, 256, 3)))
    for top in range(10, SIDE - 40, 50):
        font, colour = ImageFont.load_default(int(rng.integers(12, 28))), tuple(rng.integers(0, 110, 3))
        ImageDraw.Draw(image).text((int(rng.integers(5, 80)), top), rng.choice(lines)[:20], colour, font)
    return (np.asarray(image, np.float32) / 127.5 - 1).transpose(2, 0, 1)[None].copy()


def boxes(scores):
    """Return each connected region of likely text as its corners and its mean score, if that is at least a half."""
    labels, _ = ndimage.label(scores > 0.3)
    found = (
        (rows.start, columns.start, rows.stop, columns.stop, scores[labels == number].mean())
        for number, (rows, columns) in enumerate(ndimage.find_objects(labels), start=1)
    )
    return [box for box in found if box[4] >= 0.5]


def overlap(first, second):
    shared = np.prod(np.maximum(np.minimum(first[2:4], second[2:4]) - np.maximum(first[:2], second[:2]), 0))
    return shared / (sum(np.prod(np.subtract(box[2:4], box[:2])) for box in (first, second)) - shared)


def check_detector(path, folder):
    text = (folder / ".data/fortunes/usr/share/games/fortunes/science").read_text("latin-1")
    lines, rng = [line.strip() for line in text.splitlines() if len(line.strip()) > 20], np.random.default_rng(0)
    original = ort.InferenceSession(path)
    feeds = [{original.get_inputs()[0].name: page(lines, rng)} for _ in range(2 * PAGES)]
    result = fnopt.optimize(path, passes="tune", feeds=feeds[:PAGES], cache=False)
    with tempfile.TemporaryDirectory() as scratch:
        tuned = ort.InferenceSession(result.save(Path(scratch, "tuned.onnx")).path)
    overlaps, gaps, extra = [], [], 0
    for feed in feeds[PAGES:]:
        expected, actual = (boxes(session.run(None, feed)[0][0, 0]) for session in (original, tuned))
        extra += len(actual) - len(expected)
        for box in expected:
            nearest = max(actual, key=lambda other, box=box: overlap(box, other), default=(0,) * 5)
            overlaps.append(overlap(box, nearest))
            gaps.append(abs(box[4] - nearest[4]))
    print(f"detector: {result.report.verification.reason}; {result.report.verification.performance}")
    print(
        f"detector: {np.sum(np.array(overlaps) > 0.9)} of {len(overlaps)} boxes overlap by over 0.9, {extra:+} boxes; "
        f"scores differ by {np.mean(gaps):.4f} in the mean and {np.max(gaps):.4f} at most"
    )


if __name__ == "__main__":
    tasks = Path(sys.argv[1])
    check_decoder(tasks / "smollm-step")
    check_transcripts(tasks / "wav2vec2")
    check_detector(Path(sys.argv[2]), tasks)
