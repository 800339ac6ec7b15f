"""How many wrong models verification catches, with generated inputs alone.

    python -m tests.benchmarks.faults DIR [--models a,b] [--each N] [--traps]

It seeds one small fault at a time into fnopt's own result for each model in DIR. A fault counts if, in ONNX Runtime, it
makes one of the model's feeds fail, or moves an output by more than a thousandth of its largest magnitude.
With --traps it takes the peers' wrong results on the conformance suite's traps instead.
"""

from __future__ import annotations

import argparse
import os
import random
from collections import Counter
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np
import onnx
from onnx import numpy_helper

import fnopt
from fnopt.testing.suite import TRAPS, trap_feeds
from tests.support import assert_close, session

ORDERED = ("Sub", "Div", "Pow", "Concat", "Less", "LessOrEqual", "Greater", "GreaterOrEqual", "Where", "MatMul")


def change_an_attribute(model, rng, feed):
    numeric = [a for node in model.graph.node for a in node.attribute if a.type in (a.INT, a.FLOAT, a.INTS)]
    attribute = rng.choice(numeric)
    if attribute.type == attribute.FLOAT:
        attribute.f *= rng.choice([0.5, 2, 1000])
    elif attribute.type == attribute.INT:
        attribute.i += rng.choice([-1, 1])
    elif len(set(attribute.ints)) > 1:
        attribute.ints[-2:] = attribute.ints[-2:][::-1]
    else:
        attribute.ints[0] += rng.choice([-1, 1])


def swap_operands(model, rng, feed):
    node = rng.choice([node for node in model.graph.node if node.op_type in ORDERED and len(node.input) > 1])
    node.input[-2:] = node.input[-2:][::-1]


def drop_a_node(model, rng, feed):
    weights = {tensor.name for tensor in model.graph.initializer}
    kinds = (
        "Add",
        "Sub",
        "Mul",
        "Div",
        "Relu",
        "LeakyRelu",
        "Erf",
        "Tanh",
        "Sigmoid",
        "Sqrt",
        "Neg",
        "Softmax",
        "And",
        "LayerNormalization",
    )
    node = rng.choice([node for node in model.graph.node if node.op_type in kinds])
    node.CopyFrom(onnx.helper.make_node("Identity", [next(n for n in node.input if n not in weights)], node.output))


def scale_a_weight(model, rng, feed):
    tensor = rng.choice([tensor for tensor in model.graph.initializer if tensor.data_type == tensor.FLOAT])
    with np.errstate(over="ignore"):
        tensor.CopyFrom(
            numpy_helper.from_array(np.asarray(numpy_helper.to_array(tensor) * np.float32(1.01)), tensor.name)
        )


def freeze_a_size(model, rng, feed):
    """At its value on the first feed: in the result of a Shape, or in the target of a Reshape."""
    node = rng.choice([node for node in model.graph.node if node.op_type in ("Shape", "Reshape")])
    model.graph.output.add(name=node.output[0])
    (value,) = session(model).run([node.output[0]], feed)
    model.graph.output.pop()
    model.graph.initializer.append(
        numpy_helper.from_array(value if node.op_type == "Shape" else np.array(value.shape), "frozen")
    )
    inputs = ["frozen"] if node.op_type == "Shape" else [node.input[0], "frozen"]
    node.CopyFrom(onnx.helper.make_node("Identity" if node.op_type == "Shape" else "Reshape", inputs, node.output))


FAULTS = (change_an_attribute, swap_operands, drop_a_node, scale_a_weight, freeze_a_size)


def results(model, feeds):
    runner = session(model)
    return [output for feed in feeds for output in runner.run(None, feed)]


def changes_an_output(model, feeds, expected):
    try:
        actual = results(model, feeds)
    except Exception:
        return True
    return any(
        a.shape != e.shape or not np.abs(a - e).max() <= 1e-3 * np.abs(e).max()
        for a, e in zip(actual, expected, strict=True)
    )


def is_caught(original, wrong):
    try:
        fnopt.verify_models(original, wrong)
    except fnopt.VerificationError as error:
        if error.verification.inputs_path:
            os.remove(error.verification.inputs_path)
        return True
    except fnopt.ModelError:  # not even well formed enough to load
        return True
    return False


def seeded_faults(folder, names, each):
    tally = Counter()
    for name in names:
        path, rng = folder / f"{name}.onnx", random.Random(name)
        feeds = [dict(np.load(feed)) for feed in sorted(folder.glob(f"{name}.?.npz"))]
        right = fnopt.optimize(path, verify=False, cache=False).to_proto().SerializeToString()
        expected = results(right, feeds)
        for index in range(each):
            model, fault = onnx.ModelProto.FromString(right), FAULTS[index % len(FAULTS)]
            try:
                fault(model, rng, feeds[0])
            except IndexError:  # the model has no place for it
                continue
            tally["seeded"] += 1
            if changes_an_output(model, feeds, expected):
                caught = is_caught(path, model)
                tally.update({"change an output": 1, "caught": caught})
                if not caught:
                    print(f"missed: {name}, fault {index}, {fault.__name__}")
        print(name, dict(tally), flush=True)


def peers_on_traps():
    import onnxscript.optimizer
    import onnxsim
    import onnxslim

    peers = {
        "onnxsim": lambda model: onnxsim.simplify(model)[0],
        "onnxslim": onnxslim.slim,
        "onnxscript": onnxscript.optimizer.optimize,
    }
    for peer, optimize in peers.items():
        wrong, missed = 0, []
        for path in TRAPS:
            feeds = trap_feeds(path)
            original, copy = (onnx.parser.parse_model(path.read_text()) for _ in range(2))
            try:
                result = optimize(copy)
            except Exception:  # a crash is no wrong result
                continue
            try:
                assert_close(results(result, feeds), results(original, feeds))
            except Exception:
                wrong += 1
                missed += [] if is_caught(original, result) else [path.stem]
        print(f"{peer}: {wrong - len(missed)} of {wrong} wrong results caught; missed: {', '.join(missed) or 'none'}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--models", default="minilm,minilm-int8,piper,resnet50,llama-deep")
    parser.add_argument("--each", type=int, default=50)
    parser.add_argument("--traps", action="store_true")
    args = parser.parse_args()
    peers_on_traps() if args.traps else seeded_faults(args.folder, args.models.split(","), args.each)


if __name__ == "__main__":
    main()
