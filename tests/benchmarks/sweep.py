"""Time every command and public function on a tiny, a deep and a wide model, and on ten times the last two.

    python -m tests.benchmarks.sweep [--only WORD]

The deep model is a stack of gated recurrent blocks, as an exporter unrolls them. The wide one is a recommender with a
table and an input for each feature. Each figure is the best of a few runs, in milliseconds.
"""

import argparse
import asyncio
import os
import tempfile
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np
import onnx
import onnx_ir as ir

import fnopt
import fnopt.backend
from fnopt.passes.standard.rules.redundancy import remove_copy
from fnopt.rules import RulePass
from fnopt.testing import assert_becomes, assert_unchanged, conformance
from tests.benchmarks.timing import best_time, process
from tests.support import FNOPT, parse, sample_feed

ENTRIES = 10_000
GATED = """s{i} = Shape(v{i})  n{i} = Gather(s{i}, zero)  u{i} = Unsqueeze(n{i}, first)
    k{i} = Concat<axis = 0>(u{i}, rest)
    t{i} = Transpose(w{i})  m{i} = MatMul(v{i}, t{i})  a{i} = Add(m{i}, b{i})
    g{i}, h{i} = Split<axis = 1, num_outputs = 2>(a{i})
    z{i} = Sigmoid(g{i})  c{i} = Tanh(h{i})  d{i} = Sub(c{i}, v{i})  e{i} = Mul(z{i}, d{i})  f{i} = Add(v{i}, e{i})
    v{j} = Reshape(f{i}, k{i})"""
FEATURE = """c{i} = Cast<to = 7>(id{i})  e{i} = Gather(table{i}, c{i})  s{i} = ReduceSum<keepdims = 0>(e{i}, second)
    d{i} = Identity(s{i})  t{i} = Tanh(d{i})"""


def deep(count):
    body = " ".join(GATED.format(i=i, j=i + 1) for i in range(count))
    weights = {f"{name}{i}": dims for i in range(count) for name, dims in (("w", (128, 64)), ("b", (128,)))}
    return parse(f"(float[N,64] v0) => (float[N,64] v{count}) {{ {body} }}", zero=0, first=[0], rest=[-1], **weights)


def wide(count):
    inputs, joined = (", ".join(text.format(i) for i in range(count)) for text in ("int32[N,4] id{}", "t{}"))
    body = " ".join(FEATURE.format(i=i) for i in range(count))
    text = f"({inputs}) => (float[N,8] y) {{ {body} all = Concat<axis = 1>({joined})  y = MatMul(all, w) }}"
    return parse(text, second=[1], w=(16 * count, 8), **{f"table{i}": (1000, 16) for i in range(count)})


MODELS = {
    "tiny": lambda: parse("(float[N,2] x) => (float[N,2] y) { i = Identity(x)  y = Relu(i) }"),
    "deep": lambda: deep(100),
    "deep x10": lambda: deep(1000),
    "wide": lambda: wide(200),
    "wide x10": lambda: wide(2000),
}


def commands(path, out):
    lines = [
        f"optimize {path} -o {out} --no-cache --no-verify",
        f"optimize {path} -o {out} --no-cache",
        f"optimize {path} -o {out}",
        f"optimize {path} -o {out} --no-cache --opset 23 --dim N=1",
        f"verify {path} {path}",
        f"run {path} --no-cache",
        f"run {path} -i {path.with_suffix('.npz')}",
        f"run {path} --jit-level 0 --profile --no-verify",
        f"run-pass standard {path} -o {out}",
        f"run-pass standard {path} --diff",
        f"compare {path} --pass standard",
    ]
    for line in lines:
        yield (
            f"fnopt {line}".replace(f"{path.parent}/model", "M").replace(f" -o {out}", ""),
            process(FNOPT, *line.split()),
        )


def functions(model, path, out):
    feed, result = sample_feed(model), fnopt.optimize(path, cache=False)
    compiled, interpreted, as_ir = fnopt.compile(path), fnopt.InterpreterExecutable(path), ir.from_proto(model)
    for form in (model, as_ir):  # for those that use the cache
        fnopt.optimize(form)
    yield "optimize(path, cache=False, verify=False)", lambda: fnopt.optimize(path, cache=False, verify=False)
    yield "optimize(path, cache=False)", lambda: fnopt.optimize(path, cache=False)
    yield "optimize(path)", lambda: fnopt.optimize(path)
    yield "optimize(proto)", lambda: fnopt.optimize(model)
    yield "optimize(ir_model)", lambda: fnopt.optimize(as_ir)
    yield "optimize(path).model", lambda: fnopt.optimize(path).model
    yield "optimize_many([path], folder)", lambda: fnopt.optimize_many([path], out.with_name("many"))
    yield "Result.save", lambda: result.save(out)
    yield "Result.to_proto", result.to_proto
    yield "verify_models", lambda: fnopt.verify_models(path, path)
    yield "compile(path, cache=False)", lambda: fnopt.compile(path, cache=False)
    yield "compile(path)", lambda: fnopt.compile(path)
    yield "compiled.run", lambda: compiled.run(None, feed)
    yield "compiled.run_async", lambda: asyncio.run(compiled.run_async(None, feed))
    yield "InterpreterExecutable(path)", lambda: fnopt.InterpreterExecutable(path)
    yield "interpreted.run", lambda: interpreted.run(None, feed)
    yield "interpreted.profile", lambda: interpreted.profile(feed).table()
    yield "PassRunner().run", lambda: fnopt.PassRunner().run("standard", path)
    idle = fnopt.ir_pass("idle", lambda model: None)
    yield "ir_pass", lambda: fnopt.PassRunner().run(idle, path)
    yield "proto_pass", lambda: fnopt.PassRunner().run(fnopt.proto_pass("idle", lambda model: None), path)
    yield "RulePass", lambda: fnopt.PassRunner().run(RulePass("copies", remove_copy), path)
    yield "compare_passes", lambda: fnopt.compare_passes(path, ["standard"])
    yield (
        "shape_size_bytes, on each weight",
        lambda: list(map(fnopt.shape_size_bytes, as_ir.graph.initializers.values())),
    )
    yield "backend.run_model", lambda: fnopt.backend.run_model(model, feed)
    hosted, text = fnopt.compile(path, host_kernels=[Tanh()]), as_text(model)
    yield "compile(path, host_kernels=[Tanh])", lambda: fnopt.compile(path, host_kernels=[Tanh()])
    yield "hosted.run", lambda: hosted.run(None, feed)
    yield "testing.assert_unchanged", lambda: assert_unchanged(idle, text)
    yield "testing.assert_becomes", lambda: assert_becomes(idle, text, text)


class Tanh(fnopt.HostKernel):
    domain, op_type = "", "Tanh"

    def run(self, x):
        return np.tanh(x)

    def cache_key(self):
        return ""


def as_text(model):
    """With inputs for weights, as nobody writes those out."""
    bare = ir.from_proto(model)
    for value in [value for value in bare.graph.initializers.values() if value.dtype.is_floating_point()]:
        bare.graph.initializers.pop(value.name).const_value = None
        bare.graph.inputs.append(value)
    return onnx.printer.to_text(ir.to_proto(bare))


def without_a_model(folder):
    """Each job, with what must come before it."""
    cache, suite = fnopt.DiskCache(), conformance("standard")
    cases = [case.values[0] for case in suite.pytestmark[0].args[1]]

    def fill():
        for number in range(cache.usage().entries, ENTRIES):
            cache.put(f"{number:032x}", lambda path: path.write_bytes(b"."))

    def export(**where):
        with fnopt.export_metrics(**where):
            pass

    yield "fnopt plugins", process(FNOPT, "plugins")
    for verb in ("info", "prune", "clear"):
        yield f"fnopt cache {verb}, with {ENTRIES:,} entries", process(FNOPT, "cache", verb), fill
    yield "installed_plugins", fnopt.installed_plugins
    yield "export_metrics(file=...)", lambda: export(file=folder / "metrics.prom")
    yield "export_metrics(port=...)", lambda: export(port=0)
    yield "backend.run_node", lambda: fnopt.backend.run_node(onnx.helper.make_node("Neg", ["x"], ["y"]), [np.ones(2)])
    yield "backend.supports_device", lambda: fnopt.backend.supports_device("CPU")
    yield "testing.conformance, all cases", lambda: list(map(suite, cases))


def milliseconds(job, between=lambda: None):
    rounded = float(f"{best_time(job, 0.7, between) * 1e3:.3g}")
    return f"{rounded:9,g}"


def main(only=""):
    rows = {}
    for make in MODELS.values():
        with tempfile.TemporaryDirectory() as folder:
            os.environ["FNOPT_CACHE_DIR"] = f"{folder}/cache"
            model, path, out = make(), Path(folder, "model.onnx"), Path(folder, "out.onnx")
            onnx.save(model, path)
            np.savez(path.with_suffix(".npz"), **sample_feed(model))
            rows.setdefault("nodes", []).append(f"{len(model.graph.node):9,}")
            rows.setdefault("MB", []).append(f"{path.stat().st_size / 1e6:9.1f}")
            for line in (f"optimize {path} -o {out}", f"run {path} -i {path.with_suffix('.npz')}"):
                process(FNOPT, *line.split())()  # for those that use the cache
            for name, job in (*commands(path, out), *functions(model, path, out)):
                if only in name:
                    rows.setdefault(name, []).append(milliseconds(job))
    print(f"{'':58}", *(f"{name:>9}" for name in MODELS))
    for name, cells in rows.items():
        print(f"{name:58}", *cells)
    with tempfile.TemporaryDirectory() as folder:
        os.environ["FNOPT_CACHE_DIR"] = f"{folder}/cache"
        for name, *steps in without_a_model(Path(folder)):
            if only in name:
                print(f"{name:58}", milliseconds(*steps))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--only", default="")
    main(parser.parse_args().only)
