"""Holding what inference claims about a model against one real run of it."""

import math

import numpy as np

from fnopt.graph.analysis import working_graph
from fnopt.graph.dims import Expr
from fnopt.graph.inference import Inference
from fnopt.model.load import load

_OPERATIONS = {
    "broadcast": lambda *sizes: np.broadcast_shapes(*zip(sizes))[0],
    "copy": lambda wanted, copied: wanted or copied,
    "floor": lambda a, b: a // b,
    "max": max,
    "min": min,
    "mod": lambda a, b: a % b,
    "quotient": lambda a, b: a // b if b else None,
}


def inferred(model):
    """The model's graph after two rounds of inference, so that what the first has learned is in use."""
    working = working_graph(load(model).to_model(), "run", inline=False)
    inference = Inference(working)
    for _ in range(2):
        inference.bind_inputs()
        inference.infer_graph(working.graph)
    return working.graph, working.sizes, inference.conflicts


def assert_claims_hold(model, feed, results):
    graph, sizes, conflicts = inferred(model)
    assert not conflicts, f"the node is said not to run: {conflicts}"
    outputs = [pair for pair in zip(graph.outputs, results, strict=True) if isinstance(pair[1], np.ndarray)]
    arrays = {value: feed[value.name] for value in graph.inputs}
    real = _real_sizes(sizes.atoms, arrays, outputs)
    for atom, size in zip(sizes.atoms, real, strict=True):
        assert size is None or atom.low <= size <= atom.high, f"{atom} is {size}"
        assert size is None or _evaluate(atom.dim, real) in (None, size), f"{atom} is {size}"
    for value, array in outputs:
        assert value.dtype is None or value.dtype.numpy() == array.dtype, f"{value} is of {array.dtype}"
        for claims, facts in ((value.shape, array.shape), (value.items, array.ravel().tolist())):
            if claims is not None:
                found = [_evaluate(claim, real) for claim in claims]
                assert len(found) == len(facts), f"{claims} stands for {facts}"
                assert all(a in (None, b) for a, b in zip(found, facts, strict=True)), f"{found} stands for {facts}"


def _real_sizes(atoms, arrays, outputs):
    """What each atom is in this run, or None. An unknown that belongs to no input is read off the outputs."""
    shown = {
        dim.atom: size
        for value, array in outputs
        for dim, size in zip(value.shape or (), array.shape, strict=False)
        if isinstance(dim, Expr)
    }
    real = []
    for atom in atoms:
        owner = atom.operands[0]
        if atom.kind in _OPERATIONS:
            operands = [_evaluate(operand, real) for operand in atom.operands]
            real.append(None if None in operands else _OPERATIONS[atom.kind](*operands))
        elif owner in arrays and atom.kind in ("size", "element"):
            facts = arrays[owner].shape if atom.kind == "size" else arrays[owner].ravel().tolist()
            real.append(facts[atom.operands[1]] if atom.operands[1] < len(facts) else None)
        else:
            real.append(shown.get(atom))
    return real


def _evaluate(dim, real):
    if isinstance(dim, int):
        return dim
    terms = [[factor, *(real[number] for number in monomial)] for monomial, factor in dim.terms.items()]
    return None if any(None in term for term in terms) else sum(map(math.prod, terms))
