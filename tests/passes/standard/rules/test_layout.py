"""Casts, views, transposes, slices, concatenations, gathers and broadcasts."""

import numpy as np
import pytest

from tests.support import assert_becomes, assert_stays, parse

END = [2**63 - 1]


@pytest.mark.parametrize(
    ("source", "middle", "target", "to", "left"),
    [
        ("float", 11, "float", 1, ""),
        ("bool", 7, "float", 1, "Cast"),
        ("float16", 1, "double", 11, "Cast"),
        ("int32", 7, "int8", 3, "Cast"),
    ],
)
def test_a_cast_through_a_wider_type_goes(source, middle, target, to, left):
    text = f"({source}[4] x) => ({target}[4] y) {{ a = Cast<to={middle}>(x)  b = Cast<to={to}>(a)  y = Abs(b) }}"
    assert_becomes(text, f"{left} Abs", by="merge_casts")


@pytest.mark.parametrize(
    ("source", "middle", "target", "to"),
    [
        ("float", 10, "float", 1),
        ("int64", 11, "int64", 7),
        ("int32", 1, "int32", 6),
        ("int64", 9, "int64", 7),
        ("int16", 1, "uint8", 2),
    ],
)
def test_a_cast_that_loses_something_stays(source, middle, target, to):
    assert_stays(f"({source}[4] x) => ({target}[4] y) {{ a = Cast<to={middle}>(x)  y = Cast<to={to}>(a) }}")


def test_cast_like_lets_go_of_its_example():
    assert_becomes("(int64[2] x, float[2] f) => (float[2] y) { e = Exp(f)  y = CastLike(x, e) }", "Cast")


@pytest.mark.parametrize("opset", [11, 18])
def test_a_chain_of_views_becomes_one(opset):
    first, second = (
        ("Unsqueeze<axes=[0]>(x)", "Unsqueeze<axes=[-1]>(a)") if opset < 13 else ("Unsqueeze(x, i)", "Unsqueeze(a, j)")
    )
    model = parse(f"(float[N,M] x) => (float[1,N,M,1] y) {{ a = {first}  y = {second} }}", opset, i=[0], j=[-1])
    assert_becomes(model, "Unsqueeze", by="merge_views")


def test_a_copied_size_refers_to_the_inner_reshape():
    model = parse("(float[2,6] x) => (float[4,3,1] y) { a = Reshape(x, s)  y = Reshape(a, t) }", s=[4, 3], t=[0, 0, 1])
    assert_becomes(model, "Reshape", by="merge_views")


def test_views_cancel_across_an_elementwise_operator():
    model = parse(
        "(float[N,6] x) => (float[N,6] y) { a = Reshape(x, s)  b = Exp(a)  y = Reshape(b, t) }", s=[0, 2, 3], t=[0, 6]
    )
    assert_becomes(model, "Exp", by="merge_views_across")


def test_transposes_merge_and_cancel():
    text = """(float[2,3,4] x) => (float[?,?,?] y) {{ a = Transpose<perm=[1,2,0]>(x)  b = Transpose<perm={}>(a)
        y = Neg(b) }}"""
    assert_becomes(text.format([2, 0, 1]), "Neg", by="merge_transposes")
    assert_becomes(text.format([1, 2, 0]), "Transpose Neg", by="merge_transposes")


def test_transposes_cancel_across_a_region():
    text = """(float[N,3,4,5] x, float[N,3,4,5] z) => (float[N,3,4,5] y) {
        a = Transpose<perm=[0,2,3,1]>(x)  b = Transpose<perm=[0,2,3,1]>(z)  c = Sub(a, bias)  d = Sigmoid(c)
            e = Mul(c, d)
        f = Sub(e, b)  y = Transpose<perm=[0,3,1,2]>(f) }"""
    assert_becomes(parse(text, bias=(3,)), "Sub Sigmoid Mul Sub", by="move_transposes")


def test_transposes_stay_where_moving_them_would_not_pay():
    assert_stays("(float[2,3] x, float[3,2] z) => (float[2,3] y) { a = Transpose(x)  b = Sub(a, z)  y = Transpose(b) }")


def test_slices_merge():
    text = "(float[N,9] x) => (float[?,?] y) { t = Slice(x, a, b, c, d)  y = Slice(t, e, f, g) }"
    assert_becomes(
        parse(text, a=[-2], b=[-99], c=[1], d=[-2], e=[1, 1], f=END * 2, g=[0, 1]), "Slice", by="merge_slices"
    )


def test_slices_of_a_dynamic_axis_do_not_merge():
    assert_stays(
        parse("(float[N] x) => (float[?] y) { t = Slice(x, a, b)  y = Slice(t, c, d) }", a=[1], b=[-1], c=[-2], d=END)
    )


def test_slices_that_tile_an_axis_become_a_split():
    text = "(float[N,5] x) => (float[N,2] y, float[N,?] z) { y = Slice(x, a, b, axis)  z = Slice(x, c, d, axis) }"
    assert_becomes(parse(text, a=[0], b=[2], c=[2], d=END, axis=[1]), "Split", by="merge_slices_into_split")
    assert_stays(parse(text, a=[0], b=[2], c=[3], d=END, axis=[1]))


def test_splitting_and_concatenating_cancel_only_in_order():
    text = "(float[4] x) => (float[4] y) {{ a, b = Split<num_outputs=2>(x)  c = Concat<axis=0>({})  y = Neg(c) }}"
    assert_becomes(text.format("a, b"), "Neg", by="rejoin_parts")
    assert_stays(text.format("b, a"))


def test_a_slice_of_a_concat_is_its_operand_only_where_they_line_up():
    text = "(float[2] a, float[3] b) => (float[?] y) { c = Concat<axis=0>(a, b)  s = Slice(c, i, j)  y = Neg(s) }"
    assert_becomes(parse(text, i=[2], j=END), "Neg", by="take_concat_operand")
    assert_stays(parse(text, i=[0], j=[3]))


def test_concats_flatten_along_one_axis_only():
    text = "(float[2,2] a, float[2,4] b) => (float[?,?] y) {{ c = Concat<axis=1>(a, a)  y = Concat<axis={}>(b, c) }}"
    assert_becomes(text.format(-1), "Concat", by="flatten_concats")
    assert_stays(text.format(0))


def test_an_empty_operand_goes():
    model = parse("(float[N] x) => (float[N] y) { c = Concat<axis=0>(e, x)  y = Neg(c) }", e=np.float32([]))
    assert_becomes(model, "Neg", by="drop_empty_operands")


def test_a_gather_of_everything_goes_only_in_order():
    text = "(float[3,N] x) => (float[3,N] y) { g = Gather(x, i)  y = Neg(g) }"
    assert_becomes(parse(text, i=[0, 1, -1]), "Neg", by="remove_gather_of_all")
    assert_stays(parse(text, i=[0, 2, 1]))


def test_gathers_merge_and_take_on_views():
    text = "(float[5,N] x) => (float[1,N] y) { a = Gather(x, i)  b = Gather(a, j)  y = Unsqueeze(b, z) }"
    assert_becomes(parse(text, i=[4, -2, 0], j=1, z=[0]), "Gather", by="merge_gathers")


def test_indexing_a_stack_gives_the_operand():
    text = """(float[3] a, float[3] b) => (float[3] y) {
        p = Unsqueeze(a, z)  q = Unsqueeze(b, z)  s = Concat<axis=0>(p, q)  g = Gather(s, i)  y = Neg(g) }"""
    assert_becomes(parse(text, z=[0], i=-1), "Neg", by="take_stacked_operand")


def test_repeating_heads_becomes_a_gather_but_tiling_them_does_not():
    text = "(float[N,2,8] x) => (float[N,6,8] y) { a = Unsqueeze(x, i)  b = Expand(a, s)  y = Reshape(b, t) }"
    assert_becomes(parse(text, i=[2], s=[1, 1, 3, 1], t=[0, 6, 8]), "Gather", by="gather_repeats")
    assert_stays(parse(text, i=[1], s=[1, 3, 1, 1], t=[0, 6, 8]))


def test_an_expand_goes_only_where_broadcasting_does_the_same():
    text = "(float[N,3] x, float[3] k) => (float[?,3] y) {{ s = Shape({})  e = Expand(k, s)  y = Sub(x, e) }}"
    assert_becomes(text.format("x"), "Sub", by="broadcast_instead")
    assert_stays(text.format("z").replace("float[3] k", "float[3] k, float[N,3] z"))


def test_an_expand_target_keeps_only_what_grows():
    text = "(float[N,1] x) => (float[N,4] y) { n = Shape<end=1>(x)  s = Concat<axis=0>(n, four)  y = Expand(x, s) }"
    assert_becomes(parse(text, four=[4]), "Expand", by="fix_expand_target")


def test_merging_leading_axes_around_a_transpose_goes():
    text = """(float[2,3,4,5] x) => (float[?,?,?,?] y) { a = Reshape(x, s)  b = Transpose<perm=[0,2,1]>(a)
        y = Reshape(b, t) }"""
    assert_becomes(parse(text, s=[-1, 4, 5], t=[2, 3, 5, 4]), "Transpose", by="transpose_without_merging")
    assert_stays(parse(text, s=[-1, 4, 5], t=[2, 3, 4, 5]))
