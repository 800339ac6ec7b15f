import numpy as np

from tests.support import assert_becomes, parse


def test_a_branch_decided_by_a_shape_is_inlined_although_its_names_are_taken():
    text = """(float[N,1] x) => (float[N,1] y) {
        s = Shape<start=1>(x)  c = Equal(s, one)
        u = If<then_branch = a () => (float[N,1] p) { t = Abs(x)  p = Exp(t) }, else_branch = b () => (float[N,1] q) {
            q = Sin(x) }>(c)
        t = Cos(u)  y = Neg(t) }"""
    assert_becomes(parse(text, one=[1]), "Abs Exp Cos Neg", by="inline_known_branch")


def test_both_branches_are_optimized_and_reuse_outer_work():
    text = """(float[2] x, bool c) => (float[2] y, float[2] e) {
        e = Exp(x)
        y = If<then_branch = a () => (float[2] p) { t = Exp(x)  p = Neg(t) },
               else_branch = b () => (float[2] q) { u = Neg(x)  v = Neg(u)  q = Sin(v) }>(c) }"""
    feeds = [{"x": np.float32([1, 2]), "c": np.array(c)} for c in (True, False)]
    assert_becomes(text, "Exp If Neg Sin", feeds=feeds)


def test_an_if_whose_branches_agree_goes():
    text = """(float[2] x, bool c) => (float[2] y) {
        t = If<then_branch = a () => (float[2] p) { p = Identity(x) }, else_branch = b () => (float[2] q) {
            q = Identity(x) }>(c)
        y = Neg(t) }"""
    assert_becomes(text, "Neg", by="hoist_common_result")


def loop(step):
    return parse(
        f"""(float[2] x) => (float[?] y) {{
        y = Loop<body = b (int64 i, bool c, float[2] s) => (bool d, float[?] t) {{
            d = Identity(c)  n = Size(s)  f = Cast<to=1>(n)  m = Sub(s, f)  t = {step} }}>(count, "", x) }}""",
        count=3,
    )


def test_a_shape_that_a_loop_keeps_is_known_in_its_body():
    assert_becomes(loop("Abs(m)"), "Loop Identity Sub Abs")


def test_a_shape_that_grows_in_a_loop_is_not_taken_from_its_declaration():
    model = loop("Concat<axis=0>(m, x)")
    assert_becomes(model, "Loop Identity Size Cast Sub Concat")


def test_a_scan_body_knows_the_shape_of_a_row():
    text = """(float[N,2] x, float[2] z) => (float[2] y) {
        y = Scan<num_scan_inputs=1, body = b (float[2] s, float[2] r) => (float[2] t) {
            h = Shape(r)  v = Reshape(r, h)  t = Sub(s, v) }>(z, x) }"""
    assert_becomes(text, "Scan Sub", feeds=[{"x": np.ones((3, 2), np.float32), "z": np.float32([1, 2])}])


def test_known_sequences_become_tensors():
    text = """(float[4,N] x) => (float[2,N] y) { s = SplitToSequence(x, two)  a = SequenceAt(s, i)
        b = SequenceAt(s, j)  y = Sub(a, b) }"""
    assert_becomes(parse(text, two=2, i=0, j=-1), "Split Sub", by="split_into_tensors")
    text = """(float[N] a, float[N] b) => (float[?] y) { s = SequenceConstruct(a)  t = SequenceInsert(s, b)
        y = ConcatFromSequence<axis=0>(t) }"""
    assert_becomes(text, "Concat", by="read_known_sequence")


def test_a_sequence_of_unknown_length_stays():
    text = "(float[N] x) => (float[?] y) { s = SplitToSequence(x, two)  y = SequenceAt(s, j) }"
    assert_becomes(parse(text, two=2, j=-1), "SplitToSequence SequenceAt")
