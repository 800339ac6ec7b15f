"""Checking that a model's graphs make sense, and sorting their nodes where they are out of order."""

from __future__ import annotations

import graphlib
from collections import Counter

import onnx

from fnopt.errors import ModelError, listing
from fnopt.model.nesting import check_nesting
from fnopt.model.walk import Body, Parts, bodies_of


def check_structure(proto: onnx.ModelProto, parts: Parts) -> list[Body]:
    """Raise ModelError for an undefined or repeated value, a cycle or deep nesting. Return the graphs it sorted."""
    nested = len(parts.graphs) > 1
    if nested or parts.functions:
        check_nesting(proto)
    unsorted: list[Body] = []
    bodies: list[Body] = [proto.graph, *proto.functions]
    for body in bodies:
        for name, reader in _check_body(body, nested, unsorted).items():
            raise ModelError(f"the value {name!r} is undefined, but {reader} reads it")
    return unsorted


def describe(node: onnx.NodeProto) -> str:
    return f"the {node.op_type} node {node.name or next(iter(node.output), '')!r}"


def _check_body(body: Body, nested: bool, unsorted: list[Body]) -> dict[str, str]:
    """Return the names that `body` needs from outside, each with a reader. Without subgraphs, `nested` saves a walk."""
    if isinstance(body, onnx.GraphProto):
        groups = [[value.name for value in body.input], [tensor.name for tensor in body.initializer]]
        results = [value.name for value in body.output]
    else:
        groups, results = [list(body.input)], list(body.output)
    for group in groups:
        if "" in group or len(set(group)) < len(group):
            name = "" if "" in group else Counter(group).most_common(1)[0][0]
            fault = f"{name!r} is listed twice" if name else "one has none"
            raise ModelError(f"the inputs and the initializers of {body.name!r} each need a name of their own: {fault}")
    defined = {""}.union(*groups)
    needed: dict[str, str] = {}
    reads = []
    for node in body.node:
        names = node.input[:]
        if nested:
            names += (name for graph in bodies_of(node) for name in _check_body(graph, nested, unsorted))
        reads.append(names)
        if not defined.issuperset(names):
            needed |= {name: describe(node) for name in names if name not in defined}
        for name in node.output[:]:
            if name and name in defined:
                raise ModelError(f"the value {name!r} is defined twice, the second time by {describe(node)}")
            defined.add(name)
    for name in results:
        if not name or name not in defined:
            raise ModelError(f"the output {name!r} of {body.name!r} is undefined: no node of that graph computes it")
    if not defined.isdisjoint(needed):
        _sort(body, reads)
        unsorted.append(body)
    return {name: reader for name, reader in needed.items() if name not in defined}


def _sort(body: Body, reads: list[list[str]]) -> None:
    nodes = list(body.node)
    producers = {name: index for index, node in enumerate(nodes) for name in node.output if name}
    sources = {index: [producers[name] for name in names if name in producers] for index, names in enumerate(reads)}
    try:
        order = list(graphlib.TopologicalSorter(sources).static_order())
    except graphlib.CycleError as error:
        names = listing(nodes[index].name or max(nodes[index].output) for index in error.args[1][1:])
        raise ModelError(f"the graph has a cycle, through the nodes {names}") from None
    places = {id(nodes[index]): place for place, index in enumerate(order)}
    body.node.sort(key=lambda node: places[id(node)])
