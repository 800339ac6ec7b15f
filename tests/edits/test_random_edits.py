"""For a long run: pytest tests/edits --hypothesis-profile=long"""

import random

from hypothesis import assume, given
from hypothesis import strategies as st

from fnopt.edits.changes import Changes
from fnopt.edits.prepare import prepare
from fnopt.model.load import load
from tests.edits.raising import raised
from tests.passes.standard.fuzz.graphs import random_graph
from tests.passes.standard.fuzz.test_random_graphs import accepted_feeds
from tests.support import assert_close, session


@given(st.randoms(use_true_random=True))
def test_a_shape_that_runs_is_not_refused_and_the_declared_sizes_are_true(source):
    builder, model, outputs = random_graph(source)
    accepted = accepted_feeds(builder, model) if outputs else {}
    assume(accepted)
    for index, results in accepted.items():
        shapes = {name: array.shape for name, array in builder.feeds[index].items()}
        prepared = prepare(load(model).to_model(), Changes(input_shapes=shapes), (), [])
        for output, result in zip(prepared.model.graph.outputs, results, strict=True):
            for dim, size in zip(output.shape or (), result.shape, strict=False):
                assert dim == size or not isinstance(dim, int)


def test_raising_the_opset_keeps_the_results():
    compared = 0
    for source in map(random.Random, range(250)):
        builder, model, outputs = random_graph(source)
        if accepted := outputs and accepted_feeds(builder, model):
            after = session(raised(model, source.randint(builder.opset + 1, 28)))
            for index, results in accepted.items():
                assert_close(after.run(None, builder.feeds[index]), results)
                compared += 1
    assert compared > 500
