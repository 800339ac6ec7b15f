"""Ensembles of decision trees."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from fnopt.kernels.ml.scores import as_rows, for_two_classes, labels, regressed, transformed
from fnopt.kernels.table import kernel
from fnopt.model.weights import Array

# In the order in which TreeEnsemble numbers them.
_MODES = ("BRANCH_LEQ", "BRANCH_LT", "BRANCH_GTE", "BRANCH_GT", "BRANCH_EQ", "BRANCH_NEQ", "BRANCH_MEMBER", "LEAF")
_TESTS = (np.less_equal, np.less, np.greater_equal, np.greater, np.equal, np.not_equal)
_AGGREGATES = ("AVERAGE", "SUM", "MIN", "MAX")
_TRANSFORMS = ("NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO", "PROBIT")
_MEMBER, _LEAF = _MODES.index("BRANCH_MEMBER"), _MODES.index("LEAF")
_MOST_PATHS = 1 << 16
"""So many pairs of a row and a tree are followed at a time."""


@dataclass
class _Forest:
    """The nodes of all trees, numbered together. Each leaf has any number of votes: a target and a weight."""

    roots: Array
    modes: Array
    features: Array
    thresholds: Array
    children: Array
    """For each node, where a failed test leads, and where a passed one does."""
    missing_passes: Array
    members: dict[int, Array]
    vote_leaves: Array
    """In ascending order."""
    vote_targets: Array
    vote_weights: Array

    def scores(self, x: Array, count: int, aggregate: str) -> tuple[Array, Array]:
        """Return each row's score for each target, and whether any tree voted for it."""
        rows = as_rows(x, np.float64 if x.dtype == np.float64 else np.float32)
        combine, start = {"MIN": (np.minimum, np.inf), "MAX": (np.maximum, -np.inf)}.get(aggregate, (np.add, 0.0))
        scores, voted = np.full((len(rows), count), start), np.zeros((len(rows), count), bool)
        for owners, votes in self._votes(rows):
            combine.at(scores, (owners, self.vote_targets[votes]), self.vote_weights[votes])
            voted[owners, self.vote_targets[votes]] = True
        return np.where(voted, scores, 0) / (len(self.roots) if aggregate == "AVERAGE" else 1), voted

    def _votes(self, rows: Array) -> Iterator[tuple[Array, Array]]:
        step = _MOST_PATHS // len(self.roots) + 1
        for top in range(0, len(rows), step):
            owners = np.arange(top, min(top + step, len(rows))).repeat(len(self.roots))
            leaves = self._descend(rows, owners)
            first, end = (np.searchsorted(self.vote_leaves, leaves, side) for side in ("left", "right"))
            for offset in range((end - first).max()):
                yield owners[first + offset < end], (first + offset)[first + offset < end]

    def _descend(self, rows: Array, owners: Array) -> Array:
        places, moving = np.resize(self.roots, len(owners)), np.arange(len(owners))
        for _ in self.modes:
            moving = moving[self.modes[places[moving]] != _LEAF]
            if not moving.size:
                return places
            nodes = places[moving]
            values, modes = rows[owners[moving], self.features[nodes]], self.modes[nodes]
            passes = np.isnan(values) & self.missing_passes[nodes]
            for mode in np.flatnonzero(np.bincount(modes)[:_MEMBER]):
                passes |= (modes == mode) & _TESTS[mode](values, self.thresholds[nodes])
            for node in np.unique(nodes[modes == _MEMBER]):
                passes[nodes == node] |= np.isin(values[nodes == node], self.members[node])
            places[moving] = self.children[nodes, passes.astype(int)]
        raise ValueError("the nodes of a tree form a cycle")


def _numbers(attributes: dict[str, Any], name: str) -> Array:
    tensor = attributes.get(f"{name}_as_tensor")
    return np.asarray(attributes.get(name, ()), np.float32) if tensor is None else np.asarray(tensor.numpy())


def _missing_passes(attributes: dict[str, Any]) -> Array:
    return np.array(
        attributes.get("nodes_missing_value_tracks_true") or [0] * len(attributes["nodes_featureids"]), bool
    )


def _forest_by_ids(attributes: dict[str, Any], prefix: str) -> _Forest:
    """Read the forest of the older operators, which name a node by tree and id. A tree's first node is its root."""
    trees = attributes["nodes_treeids"]
    numbers = {key: number for number, key in enumerate(zip(trees, attributes["nodes_nodeids"], strict=True))}
    sides = zip(
        trees, attributes["nodes_falsenodeids"], attributes["nodes_truenodeids"], attributes["nodes_modes"], strict=True
    )
    children = [(0, 0) if mode == "LEAF" else (numbers[tree, no], numbers[tree, yes]) for tree, no, yes, mode in sides]
    voters = zip(attributes[f"{prefix}_treeids"], attributes[f"{prefix}_nodeids"], strict=True)
    leaves = np.array([numbers[key] for key in voters])
    order = leaves.argsort(kind="stable")
    return _Forest(
        roots=np.unique(trees, return_index=True)[1],
        modes=np.array([_MODES.index(mode) for mode in attributes["nodes_modes"]]),
        features=np.array(attributes["nodes_featureids"]),
        thresholds=_numbers(attributes, "nodes_values"),
        children=np.array(children),
        missing_passes=_missing_passes(attributes),
        members={},
        vote_leaves=leaves[order],
        vote_targets=np.array(attributes[f"{prefix}_ids"])[order],
        vote_weights=_numbers(attributes, f"{prefix}_weights")[order],
    )


def _forest_by_places(attributes: dict[str, Any]) -> _Forest:
    """Read the forest of a TreeEnsemble, which lists leaves apart from branches. Leaves are numbered last."""
    modes, weights = attributes["nodes_modes"].numpy(), attributes["leaf_weights"].numpy()
    sides = [
        np.add(attributes[f"nodes_{side}nodeids"], np.multiply(attributes[f"nodes_{side}leafs"], len(modes)))
        for side in ("false", "true")
    ]
    listed = iter(attributes["membership_values"].numpy() if "membership_values" in attributes else ())
    members = {
        int(node): np.array(list(itertools.takewhile(lambda value: not np.isnan(value), listed)))
        for node in np.flatnonzero(modes == _MEMBER)
    }
    return _Forest(
        roots=np.array(attributes["tree_roots"]),
        modes=np.concatenate([modes, np.full(len(weights), _LEAF)]),
        features=np.array(attributes["nodes_featureids"]),
        thresholds=attributes["nodes_splits"].numpy(),
        children=np.stack(sides, 1),
        missing_passes=_missing_passes(attributes),
        members=members,
        vote_leaves=len(modes) + np.arange(len(weights)),
        vote_targets=np.array(attributes["leaf_targetids"]),
        vote_weights=weights,
    )


@kernel("TreeEnsemble", "state")
def ensemble(x: Array, state: dict[str, Any], aggregate_function: int, post_transform: int, **attributes: Any) -> Array:
    if not state:
        state["forest"] = _forest_by_places(attributes)
    count = attributes.get("n_targets") or max(attributes["leaf_targetids"]) + 1
    scores, _ = state["forest"].scores(x, count, _AGGREGATES[aggregate_function])
    return regressed(scores, _TRANSFORMS[post_transform]).astype(x.dtype)


@kernel("TreeEnsembleRegressor", "state")
def regressor(
    x: Array, state: dict[str, Any], aggregate_function: str, post_transform: str, **attributes: Any
) -> Array:
    if not state:
        state["forest"] = _forest_by_ids(attributes, "target")
    scores, _ = state["forest"].scores(x, attributes["n_targets"], aggregate_function)
    if (base := _numbers(attributes, "base_values")).size:
        scores += base
    return regressed(scores, post_transform).astype(np.float32)


@kernel("TreeEnsembleClassifier", "state")
def classifier(x: Array, state: dict[str, Any], post_transform: str, **attributes: Any) -> tuple[Array, Array]:
    if not state:
        state["forest"] = _forest_by_ids(attributes, "class")
    forest, base = state["forest"], _numbers(attributes, "base_values")
    classes = labels(attributes.get("classlabels_strings", ()), attributes.get("classlabels_int64s", ()))
    scores, voted = forest.scores(x, len(classes), "SUM")
    if len(classes) == 2 and np.ptp(forest.vote_targets) == 0:
        # One score, a probability or else a margin, speaks for the second class, whichever class it is filed under.
        column, is_probability = forest.vote_targets[0], (forest.vote_weights >= 0).all()
        scores[:, column] += base[column % base.size] if base.size else 0
        winners = classes[(scores[:, column] > (0.5 if is_probability else 0)).astype(int)]
        if column or base.size == 2:
            return winners, transformed(scores, post_transform).astype(np.float32)
        return winners, for_two_classes(scores[:, :1], post_transform, is_probability=is_probability).astype(np.float32)
    if base.size:
        scores, voted = scores + base, True
    return classes[np.where(voted, scores, -np.inf).argmax(1)], transformed(scores, post_transform).astype(np.float32)
