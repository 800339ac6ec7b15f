import numpy as np
import onnx
import pytest

from tests.support import assert_becomes, assert_stays, optimize_unverified, parse


def test_a_chain_of_constants_folds():
    model = parse("(float[2,3] x) => (float[2,3] y) { t = Transpose(w)  s = Sqrt(t)  y = Sub(x, s) }", w=(3, 2))
    assert_becomes(model, "Sub", by="fold_constants")


@pytest.mark.parametrize("shape", [(300, 700), (129, 257), (1, 400)])
def test_a_large_transposed_weight_is_right(shape):
    text = f"(float[{shape[1]},{shape[0]}] x) => (float[?,?] y) {{ t = Transpose(w)  y = Sub(x, t) }}"
    assert_becomes(parse(text, w=shape), "Sub")


def test_the_slices_of_one_weight_replace_it_together():
    text = "(float[500] x) => (float[500] y) { a = Slice(w, z, h)  b = Slice(w, h, e)  t = Sub(x, a)  y = Sub(b, t) }"
    assert_becomes(parse(text, w=(1000,), z=[0], h=[500], e=[1000]), "Sub Sub")


def test_a_weight_stored_in_sixteen_bits_stays_so():
    model = parse(
        "(float[900] x) => (float[900] y) { t = Cast<to=1>(w)  y = Sub(x, t) }", w=np.arange(900, dtype=np.float16)
    )
    assert_stays(model)


def test_a_huge_fill_is_refused_without_being_made():
    model = parse("() => (float[?,?] y) { y = ConstantOfShape(s) }", s=[2**24, 2**24])
    assert optimize_unverified(model).report.after.operators == {"ConstantOfShape": 1}


@pytest.mark.parametrize(
    ("node", "operands"),
    [
        ("Div(a, b)", {"a": [1], "b": [0]}),
        ("Cast<to=7>(a)", {"a": np.float32([np.nan])}),
        ("Cast<to=7>(a)", {"a": np.float32([1e30])}),
        ("Gather(a, b)", {"a": [1], "b": [5]}),
        ("ScatterElements(a, b, c)", {"a": [1], "b": [0, 0], "c": [2, 3]}),
    ],
)
def test_what_has_no_defined_result_is_left_to_the_runtime(node, operands):
    assert optimize_unverified(parse(f"() => (int64[1] y) {{ y = {node} }}", **operands)).report.after.nodes == 1


@pytest.mark.parametrize("opset", [9, 11, 13])
@pytest.mark.parametrize("axis", ["", "<axis = 0>", "<axis = 1>", "<axis = 2>"])
def test_softmax_is_folded_by_its_own_opsets_definition(opset, axis):
    assert_becomes(parse(f"() => (float[2,3,4] y) {{ y = Softmax{axis}(w) }}", opset=opset, w=(2, 3, 4)), "")


def test_slicing_backwards_from_before_the_start_takes_the_first_element():
    model = parse("() => (float[?] y) { y = Slice(w, a, b, z, m) }", w=(3,), a=[-9], b=[-9], z=[0], m=[-1])
    assert onnx.numpy_helper.to_array(assert_becomes(model, "").graph.initializer[0]).shape == (1,)


def test_a_long_chain_on_a_large_weight_neither_overflows_the_stack_nor_takes_exponential_time():
    nodes = " ".join(f"n{i} = Neg(v{i})  v{i + 1} = Sub(v{i}, n{i})" for i in range(60))
    assert_becomes(parse(f"() => (float[600] v60) {{ {nodes} }}", v0=(600,)), "")


def test_a_small_result_folds_although_a_step_on_the_way_is_large():
    text = "(float[300] x) => (float[300] y) { e = Expand(w, s)  m = ReduceSum<keepdims=0>(e, z)  y = Sub(x, m) }"
    assert_becomes(parse(text, w=(300,), s=[50, 300], z=[0]), "Sub")
