"""A Loop or a Scan whose body never runs."""

import numpy as np
import pytest

import fnopt
from tests.support import assert_close, no_pass, parse, run

NO_TRIPS = {"n": np.array(0), "go": np.array(True), "x": np.ones(3, np.float32)}


@fnopt.host_kernel("local", "Same")
def same(x):
    return x


def loop(given, carried, row, source="h", op="Identity"):
    return parse(f"""(int64 n, bool go, float{given} x) => (float[] last, int32[] rows) {{
        last, rows = Loop<body = b (int64 i, bool c, float{carried} h) => (bool d, float{carried} k, int32{row} r) {{
            d = {op}(c)  k = Tanh(h)  r = Cast<to=6>({source}) }}>(n, go, x) }}""")


@pytest.mark.parametrize("source", ["h", "x"])
@pytest.mark.parametrize("row", ["[3]", "[W]", "[]"])
@pytest.mark.parametrize(("given", "carried"), [("[3]", "[3]"), ("[3]", "[?]"), ("[3]", "[]"), ("[N]", "[N]")])
def test_a_loops_scan_output_has_the_shape_that_onnx_runtime_gives_it(given, carried, row, source):
    model = loop(given, carried, row, source)
    expected = run(model, NO_TRIPS)
    for jit_level in (0, 2):
        assert_close(fnopt.compile(model, jit_level=jit_level, cache=False).run(None, NO_TRIPS), expected)


def test_a_loop_on_the_host_keeps_the_declared_shape():
    model = loop("[N]", "[3]", "[3]", op="local.Same")
    executable = fnopt.compile(model, host_kernels=[same], registry=no_pass())
    assert_close(executable.run(None, NO_TRIPS), run(loop("[N]", "[3]", "[3]"), NO_TRIPS))


@pytest.mark.parametrize(("given", "row"), [("[N,3]", "[]"), ("[N,M]", "[?]"), ("[]", "[3]")])
@pytest.mark.parametrize(("axis", "shape"), [(0, (0, 3)), (1, (3, 0))])
def test_a_scan_over_nothing_keeps_the_shape_of_its_rows(given, row, axis, shape):
    model = parse(f"""(float{given} x) => (float[] y) {{ y = Scan<num_scan_inputs=1, scan_output_axes=[{axis}],
        body = b (float{row} a) => (float{row} r) {{ r = Sin(a) }}>(x) }}""")
    outputs = fnopt.compile(model, jit_level=0, verify=False).run(None, {"x": np.ones((0, 3), np.float32)})
    assert_close(outputs, [np.empty(shape, np.float32)])


def test_a_scan_of_opset_8_over_an_empty_batch():
    text = """(float[B,3] s, float[B,5,3] x) => (float[B,3] last, float[B,5,3] y) { last, y = Scan<num_scan_inputs=1,
        body = b (float[3] h, float[3] a) => (float[3] k, float[3] r) { k = Add(h, a)  r = Sin(a) }>("", s, x) }"""
    feed = {"s": np.ones((0, 3), np.float32), "x": np.ones((0, 5, 3), np.float32)}
    assert_close(fnopt.compile(parse(text, 8), jit_level=0, verify=False).run(None, feed), list(feed.values()))
