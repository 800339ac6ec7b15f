import numpy as np
import pytest

from fnopt.model.load import load
from fnopt.outcome import Estimate
from fnopt.verify.budget import speed
from fnopt.verify.budget.budget import Budget
from fnopt.verify.budget.goals import Goals
from fnopt.verify.budget.samples import Samples
from fnopt.verify.budget.tally import Tally
from tests.support import parse, sample_feed

RNG = np.random.default_rng(0)


def budget_of(model, feeds=None, quality=None, ignore_padding=False):
    samples = Samples.of(feeds or [sample_feed(model, size, size) for size in (2, 3, 4, 5)])
    return Budget(load(model).to_model(), Goals.parse(quality, ignore_padding), *samples.split(), {})


def scores(kind, expected, actual):
    model = parse("(float[N,2] x) => (float[N,2] y) { y = Identity(x) }")
    feed = {"x": np.float32(expected)}
    return budget_of(model, [feed], kind).scores(feed, {"y": feed["x"]}, {"y": np.float32(actual)})["y"].tolist()


def test_classes_are_the_overlap_of_probabilities_or_of_logits_after_a_softmax():
    assert scores("classes", [[0.9, 0.1]], [[0.6, 0.4]]) == pytest.approx([0.7])
    assert scores("classes", np.log([[9, 1]]) + 5, np.log([[6, 4]])) == pytest.approx([0.7])


def test_features_are_the_cosine():
    assert scores("features", [[1, 0], [3, 4], [0, 0]], [[1, 1], [6, 8], [0, 0]]) == pytest.approx([0.5**0.5, 1, 1])


def test_each_column_of_values_has_its_own_scale():
    assert scores("values", [[1000, 0.01]], [[1100, 0.011]]) == pytest.approx([0.9], abs=1e-6)
    assert scores("values", [[1000, 0.01]], [[1000, 0.02]]) == pytest.approx([1 - 0.5**0.5])


@pytest.mark.parametrize("kind", ["classes", "features", "values"])
def test_a_new_nan_or_another_shape_scores_nothing(kind):
    assert scores(kind, [[1, 2], [3, 4]], [[1, 2], [3, np.nan]]) == [0, 0]
    assert scores(kind, [[1, 2], [3, 4]], [[1, 2]]) == [0, 0]


@pytest.mark.parametrize(
    ("width", "output", "tail", "kind"),
    [
        (10, "float[N,10]", "y = Identity(m)", "classes"),
        (10, "float[N,10]", "y = Softmax(m)", "classes"),
        (128, "float[N,128]", "y = LogSoftmax(m)", "classes"),
        (10, "int64[N,1]", "y = ArgMax<axis = 1>(m)", "classes"),
        (128, "float[N,128]", "y = Identity(m)", "features"),
        (64, "float[N,64]", "y = LpNormalization(m)", "features"),
        (10, "float[N,10]", "y = Sigmoid(m)", "values"),
        (4, "float[N,4]", "y = Softplus(m)", "values"),
        (1, "float[N,1]", "y = Identity(m)", "values"),
    ],
)
def test_the_kind_follows_from_the_graph_and_the_values(width, output, tail, kind):
    weight = RNG.normal(0, 0.3, (16, width)).astype(np.float32)
    model = parse(f"(float[N,16] x) => ({output} y) {{ m = MatMul(x, w)  {tail} }}", w=weight)
    assert budget_of(model).kinds == {"y": kind}


def test_a_decoders_cache_is_features():
    text = """(float[1,2,1,16] x, float[1,2,P,64] past) => (float[1,2,T,64] y)
        { m = MatMul(x, w)  y = Concat<axis = 2>(past, m) }"""
    assert budget_of(parse(text, w=(16, 64))).kinds == {"y": "features"}


@pytest.mark.parametrize(("ignore_padding", "wanted"), [(False, [1, 1, 1, -1]), (True, [1, 1, 1])])
def test_padded_positions_count_unless_the_user_says_otherwise(ignore_padding, wanted):
    model = parse("(float[N,L,3] x, int64[N,L] m) => (float[N,L,3] y) { y = Identity(x) }")
    feed = {"x": np.ones((2, 2, 3), np.float32), "m": np.int64([[1, 1], [1, 0]])}
    flipped = feed["x"] * (2 * feed["m"][..., None] - 1)
    found = budget_of(model, [feed], "features", ignore_padding).scores(feed, {"y": feed["x"]}, {"y": flipped})
    assert found["y"].tolist() == pytest.approx(wanted)


def test_the_spread_counts_examples_and_not_their_rows():
    tally = Tally()
    tally.add(np.repeat([0.9, 1.0], 50), np.repeat([0, 1], 50))
    assert (tally.mean(), tally.spread()) == pytest.approx((0.95, 12.71 * 0.05))


def test_a_change_of_load_during_the_timing_is_not_reported_as_a_certain_speed_up():
    busy, idle = Estimate(0.3, 0.001), Estimate(0.1, 0.001)
    speedup = speed.speedup(speed.combined(busy, idle), idle)
    assert speedup.median - speedup.spread <= 1
