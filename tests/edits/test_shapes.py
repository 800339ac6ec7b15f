import itertools

import numpy as np
import onnx
import pytest

import fnopt
from tests.support import cli, no_pass, operators, optimize_unverified, parse, run, session

PYRAMID = parse(
    """(float[1,1,H,W] x) => (float[1,1,H,W] y) {
    p = MaxPool<kernel_shape=[2,2], strides=[2,2]>(x)  u = Resize(p, "", s)  [join] y = Add(x, u) }""",
    s=np.float32([1, 1, 2, 2]),
)


def output_shape(model, **keywords):
    output = optimize_unverified(model, **keywords).to_proto().graph.output[0]
    return [dim.dim_param or dim.dim_value for dim in output.type.tensor_type.shape.dim]


@pytest.mark.parametrize("shape", [{"input_shapes": {"x": (1, 1, 7, 8)}}, {"dims": {"H": 7, "W": 8}}])
@pytest.mark.parametrize("keywords", [{}, {"verify": False}, {"on_error": "keep"}, {"registry": no_pass()}])
@pytest.mark.parametrize("job", [fnopt.optimize, fnopt.compile])
def test_a_shape_that_cannot_run_is_an_error_that_names_the_node(job, shape, keywords):
    with pytest.raises(fnopt.UsageError, match=r"Add node 'join' gets \[1,1,7,8\] and \[1,1,6,8\], .* 7 and 6 differ"):
        job(PYRAMID, **shape, **keywords)


def test_nothing_is_written_for_a_shape_that_cannot_run(tmp_path):
    onnx.save(PYRAMID, tmp_path / "m.onnx")
    done = cli("optimize", "m.onnx", "-o", "o.onnx", "--input-shape", "x:1,1,7,7", cwd=tmp_path)
    assert done.returncode and "'join'" in done.stderr
    assert not (tmp_path / "o.onnx").exists()


THEN_FAILS = "then_branch = a () => (float[?,?,?] t) { t = Add(x, three) }"
BODIES = [
    "y = Add(x, three)",
    "y = MatMul(x, matrix)",
    "f = Flatten(x)  y = Gemm(f, matrix)",
    "f = Flatten(x)  y = Gemm<transB=1>(f, f, three)",
    "t = Constant<value_ints=[-1,4]>()  y = Reshape(x, t)",
    "t = Constant<value_ints=[2,3]>()  y = Reshape(x, t)",
    "t = Constant<value_ints=[2,3]>()  y = Expand(x, t)",
    "y = Concat<axis=1>(x, kernel)",
    "y = Conv(x, kernel)",
    "y = Conv<dilations=[2], pads=[1,0], strides=[3]>(x, kernel)",
    'y = Conv<auto_pad="SAME_UPPER">(x, kernel)',
    "y = ConvTranspose(x, kernel)",
    "y = MaxPool<kernel_shape=[4]>(x)",
    "y = AveragePool<kernel_shape=[6], strides=[2], ceil_mode=1>(x)",
    "p = MaxPool<kernel_shape=[4], strides=[2]>(x)  y = MaxPool<kernel_shape=[1]>(p)",
    "t = Transpose<perm=[0,2,1]>(x)  y = InstanceNormalization(t, three, three)",
    "y = LayerNormalization(x, three)",
    "k = Constant<value_ints=[3]>()  y, i = TopK(x, k)",
    "y, z, w = Split<axis=2, num_outputs=3>(x)",
    "i = Constant<value_int=3>()  y = Gather<axis=2>(x, i)",
    "a = Constant<value_ints=[1,1]>()  y = ReduceSum(x, a)",
    "a = Constant<value_ints=[0,0]>()  y = Squeeze(x, a)",
    "a = Constant<value_ints=[0]>()  u = Unsqueeze(x, a)  y = SpaceToDepth<blocksize=2>(u)",
    'p = Constant<value_ints=[0,0,3,0,0,0]>()  y = Pad<mode="reflect">(x, p)',
    'y = Einsum<equation="...i,ij->...j">(x, matrix)',
    """s = Shape(x)  f = Cast<to=1>(s)  h = Constant<value_floats=[1.0,1.0,0.5]>()  m = Mul(f, h)  n = Cast<to=7>(m)
    z = ConstantOfShape(n)  y = Add(z, three)""",
    f"""n = Size(x)  four = Constant<value_int=4>()  c = Less(n, four)
    y = If<{THEN_FAILS}, else_branch = b () => (float[?,?,?] e) {{ e = Neg(x) }}>(c)""",
    """n = Constant<value_int=2>()  y = Loop<body = b (int64 i, bool c, float[?,?,?] v) => (bool d, float[?,?,?] w) {
    d = Identity(c)  w = Add(x, three) }>(n, "", x)""",
]


@pytest.mark.parametrize("body", BODIES)
def test_exactly_the_shapes_that_onnx_runtime_fails_on_are_refused(body):
    model = parse(f"(float[1,C,L] x) => (y) {{ {body} }}", three=(3,), matrix=(3, 2), kernel=(1, 1, 3))
    original, registry = session(model), no_pass()
    for shape in itertools.product([1], [1, 2], range(1, 7)):
        try:
            (expected,) = original.run(None, {"x": np.ones(shape, np.float32)})
        except Exception:
            with pytest.raises(fnopt.UsageError, match="no input of the requested shape can run: the"):
                optimize_unverified(model, input_shapes={"x": shape}, registry=registry)
        else:
            declared = output_shape(model, input_shapes={"x": shape}, registry=registry)
            assert all(dim in (0, size) for dim, size in zip(declared, expected.shape, strict=False))


def test_a_branch_that_need_not_run_proves_nothing_but_two_that_fail_do():
    def model(other):
        branches = f"{THEN_FAILS}, else_branch = b () => (float[?,?,?] e) {{ e = {other} }}"
        return parse(f"(float[1,1,L] x, bool c) => (float[?,?,?] y) {{ y = If<{branches}>(c) }}", three=(3,))

    optimize_unverified(model("Neg(x)"), dims={"L": 2})
    with pytest.raises(fnopt.UsageError, match="Add node 't'"):
        optimize_unverified(model("Mul(x, three)"), dims={"L": 2})


@pytest.mark.parametrize("registry", [None, no_pass()])
def test_a_node_that_is_cut_away_need_not_run(registry):
    result = fnopt.optimize(PYRAMID, dims={"H": 7, "W": 7}, outputs=["p"], registry=registry, strict=True)
    assert operators(result.to_proto().graph) == ["MaxPool"]
    assert run(result.to_proto(), {"x": np.ones((1, 1, 7, 7), np.float32)})[0].shape == (1, 1, 3, 3)
    with pytest.raises(fnopt.UsageError, match="'join'"):
        fnopt.optimize(PYRAMID, dims={"H": 7, "W": 7}, outputs=["p"], control_rets=["join"], registry=registry)


def test_what_an_unneeded_node_demands_is_not_declared():
    model = parse("(float[N,K] x) => (float[N,K] y) { y = Relu(x)  unused = MatMul(x, w) }", w=(3, 2))
    assert output_shape(model, dims={"N": 2}) == [2, "K"]


@pytest.mark.parametrize("body", ["p = MaxPool<kernel_shape=[2]>(x)  y = Concat<axis=1>(x, p)", "y = Reshape(x, t)"])
def test_shapes_that_only_an_empty_batch_fits_get_a_note(body):
    model = parse(f"(float[N,1,L] x) => (y) {{ {body} }}", t=np.int64([0, 4]))
    assert run(model, {"x": np.ones((0, 1, 5), np.float32)})[0].size == 0
    assert "empty" in optimize_unverified(model, dims={"L": 5}).report.notes[0]


@pytest.mark.parametrize("keywords", [{"dims": {"N": 2}}, {"input_shapes": {"x": (2, 4)}}])
@pytest.mark.parametrize(
    ("body", "size"),
    [
        ("y = com.microsoft.SampleOp(x)", 2),
        ("g = com.microsoft.SampleOp(x)  m = MatMul(g, w)  y = Softmax(m)", 2),
        ("y = Concat<axis=0>(x, x)", 4),
        ("g = com.microsoft.SampleOp(x)  y = Concat<axis=0>(g, g)", "N"),
        ("y = Compress<axis=0>(x, keep)", "N"),
        ("c = Compress<axis=0>(x, keep)  y = com.microsoft.SampleOp(c)", "N"),
        ("y = Relu(z)", "N"),
        ("g = com.microsoft.SampleOp(x)  y = Add(g, z)", "N"),
    ],
)
def test_an_output_gets_the_size_of_its_name_only_where_nothing_speaks_against_it(body, size, keywords):
    model = parse(f"(float[N,4] x, float[M,4] z, bool[2] keep) => (float[N,4] y) {{ {body} }}", w=(4, 4))
    assert output_shape(model, **keywords) == [size, 4]


def test_a_name_that_is_false_of_one_output_is_not_believed_of_another():
    model = parse(
        "(float[N] x) => (float[N] y, float[N] z) { z = Concat<axis=0>(x, x)  y = com.microsoft.SampleOp(z) }"
    )
    assert output_shape(model, dims={"N": 2}) == ["N"]
