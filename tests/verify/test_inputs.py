import numpy as np
import pytest

import fnopt
from fnopt.model.load import load
from fnopt.verify.inputs.ordinary import sample_feeds
from tests.support import parse

TEXT = """(int64[batch,sequence] ids, int64[batch,sequence] attention_mask, int64[batch] lengths) => (float[?,?,?] y) {
    flat = Identity(ids)  y = Gather(table, flat) }"""


def first_group(model):
    return next(sample_feeds(load(model).to_model()))


def test_ids_masks_and_lengths_make_sense_and_are_always_the_same():
    feeds = first_group(parse(TEXT, table=(5, 2)))
    assert all(len({feed["ids"].shape[axis] for feed in feeds}) >= 2 for axis in (0, 1))
    assert set(np.concatenate([feed["ids"].ravel() for feed in feeds])) == set(range(5))
    ends = {(row[0], row[-1], row.any()) for feed in feeds for row in feed["attention_mask"]}
    assert ends == {(1, 0, True), (0, 1, True), (0, 0, False), (1, 1, True)}
    assert all(0 < feed["lengths"].min() <= feed["lengths"].max() == feed["ids"].shape[1] for feed in feeds)
    np.testing.assert_equal(feeds, first_group(parse(TEXT, table=(5, 2))))


def test_a_mask_is_as_long_as_the_past_and_the_present_together():
    text = """(float[B,S] x, float[B,T] mask, float[B,P] past) => (float[?,?] y) {
        all = Concat<axis=1>(past, x)  y = Mul(all, mask) }"""
    for feed in first_group(parse(text)):
        assert feed["mask"].shape[1] == feed["x"].shape[1] + feed["past"].shape[1] > feed["x"].shape[1]


def test_a_mask_with_a_length_of_its_own_is_first_tried_as_long_as_all_the_others():
    text = "(float[B,S] x, float[B,T] mask, float[B,P] past) => (float[?,?] y) { y = Neg(mask) }"
    for feed in first_group(parse(text)):
        assert feed["mask"].shape[1] == feed["x"].shape[1] + feed["past"].shape[1]


@pytest.mark.parametrize(
    "model",
    [
        parse(
            "(float[N,1,H,W] x) => (float[?,?,?,?] y) { a = Conv<strides=[4,4]>(x, w)  y = Conv(a, w) }", w=(1, 1, 9, 9)
        ),
        parse("(float[N,1,L] x) => (float[?,?,?] y) { y = Conv(x, w) }", w=(1, 1, 400)),
        parse("(float[N,1,H,W] x) => (float[?,?] y) { f = Flatten(x)  y = MatMul(f, w) }", w=(224 * 224, 1)),
        parse("(float[N] x) => (float[N] y) { a = Log(x)  b = Neg(a)  y = Sqrt(b) }"),
        parse("(float[N,4] x, int64[1] k) => (float[?,?] y) { y, i = TopK(x, k) }"),
    ],
)
def test_inputs_are_found_for_windows_and_narrow_domains(model):
    verification = fnopt.optimize(model).report.verification
    assert verification.outcome == "verified"
    assert verification.inputs_compared >= 2


def test_sizes_that_barely_fit_the_windows_are_not_the_last_that_are_tried():
    text = "(float[N,1,L] x) => (float[?,?,?] y) {{ c = Conv<strides=[200]>(x, w)  y = Softmax<axis={}>(c) }}"
    right, wrong = (parse(text.format(axis), w=np.full((1, 1, 500), 0.01, np.float32)) for axis in (2, 1))
    with pytest.raises(fnopt.VerificationError):
        fnopt.verify_models(right, wrong)


SIZE_AS_VALUES = """(float[1,1,16,16] masks, float[2] image_size) => (float[1,1,H,W] y) {
    longest = ReduceMax(image_size)  k = Div(side, longest)  f = Mul(image_size, k)  h = Floor(f)  ends = Cast<to=7>(h)
    crop = Slice(masks, starts, ends, axes)  hw = Cast<to=7>(image_size)  size = Concat<axis=0>(ones, hw)
    y = Resize<mode="linear">(crop, "", "", size) }"""
FIXED_BY_A_TABLE = """(float[N,3,H,W] x) => (float[N,4,L] y) {
    c = Conv<strides=[14,14]>(x, w)  r = Reshape(c, s)  y = Add(r, positions) }"""


@pytest.mark.parametrize(
    "model",
    [
        parse(SIZE_AS_VALUES, side=np.float32(16), starts=[0, 0], axes=[2, 3], ones=[1, 1]),
        parse(FIXED_BY_A_TABLE, w=(4, 3, 14, 14), s=[0, 4, -1], positions=(1, 4, 1369)),
        parse("(float[] x) => (float[] y) { c = Conv(x, w)  y = Relu(c) }", w=(2, 3, 3, 3)),
        parse("(float[N,M] x) => (float[?,?] y) { y = Reshape(x, s) }", s=[997, 4]),
    ],
    ids=["a size given as values", "a size that a table fixes", "no rank", "a fixed product"],
)
def test_inputs_are_found_where_the_declared_shapes_do_not_tell(model):
    assert fnopt.optimize(model).report.verification.outcome == "verified"


def test_a_long_chain_of_sizes_needs_no_recursion():
    names = [f"i{k}" for k in range(1100)]
    inputs = ", ".join(f"float[N{name},8] {name}" for name in names)
    model = parse(f"({inputs}) => (float[?,8] y) {{ y = Concat<axis=0>({', '.join(names)}) }}")
    assert fnopt.optimize(model).report.verification.outcome == "verified"
