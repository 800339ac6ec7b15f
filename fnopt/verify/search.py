"""Choosing the inputs to compare on: ordinary ones, then probes, then whatever it takes to reach every branch."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from fnopt.graph.from_ir import Promises
from fnopt.runtime.interface import Interface
from fnopt.verify.branches import Branches, UnreachedBody
from fnopt.verify.dead import Axis
from fnopt.verify.inputs.boundaries import Boundary
from fnopt.verify.inputs.ordinary import Generator, element_count, generators_for
from fnopt.verify.inputs.probes import Probe, Prober
from fnopt.verify.inputs.values import Feed, Recipe
from fnopt.verify.judge import Judge
from fnopt.verify.monitor import Failure
from fnopt.verify.pair import Pair
from fnopt.verify.runs import Results
from fnopt.verify.tolerance import is_inexact
from fnopt.verify.work import Work

_MORE_TRIES = 3
"""How many more groups of ordinary inputs are tried once the original has accepted an input."""
_MOST_BRANCH_RECIPES = 8
"""How many of the inputs that reached a new branch are varied in search of further ones."""
_MOST_SETTINGS = 8
_COSTLY = 20e9
"""In multiply-adds. A model that takes more work than this is compared on one ordinary input only."""
_FEEDS_FOR_FORCING = 3


class Search:
    """Hands inputs to the judge until the models have been compared on enough of them."""

    def __init__(self, pair: Pair, judge: Judge, promises: Promises) -> None:
        self._pair, self._judge, self._promises = pair, judge, promises
        self._interface = Interface.of(pair.reference.graph)
        self.branches = Branches(pair)
        self.refusal: str | None = None
        """Why the original failed on the first input that it failed on."""
        self.finite_share = 0.0
        """The largest share of finite numbers that the outputs had on any input."""
        self.unchecked_bodies: list[UnreachedBody] = []
        self.out_of_reach: list[Boundary] = []
        self._branch_recipes: list[Recipe] = []
        self._accepted_feeds: list[Feed] = []
        """The first feeds that the original accepted, and each that reached a new branch."""
        self._empty_axes: dict[bool, set[Axis]] = {True: set(), False: set()}
        """The axes that had the size 0 in an input, by whether the original accepted it."""

    def run(self, feeds: Sequence[Mapping[str, Any]] | None) -> None:
        """Raise MismatchError if the models differ. With `feeds`, inputs are generated only for unreached branches."""
        if feeds:
            accepted = self._compare(feeds, [False] * len(feeds))
            if not accepted or not self._has_unchecked_bodies() or not self._force_branches():
                return
        for generators in generators_for(self._pair.reference.graph_to_analyze):
            probers = {}
            for generator in generators:
                if prober := self._ordinary(generator):
                    self._probe(prober.probes())
                    self.out_of_reach += () if feeds else prober.out_of_reach
                    probers[generator] = prober
            for generator, prober in probers.items():
                self._reach_branches(generator, prober)
                # The first recipe is an ordinary one, which the probes have already varied.
                own = [each for each in self._branch_recipes if each.dimensions is generator.dimensions]
                self._try([each for recipe in own[1 : _MOST_BRANCH_RECIPES + 1] for each in prober.enlarged(recipe)])
            if probers:
                return

    def _ordinary(self, generator: Generator) -> Prober | None:
        """Compare on ordinary inputs until they have shown enough, and return the probes that follow from them."""
        best: tuple[tuple[bool, int], list[Recipe], Work] | None = None
        count = tries = 0
        for group in generator.groups():
            work = Work()
            accepted: list[Recipe] = []
            if generator.dimensions.sizes_depend_on_data and len(group) > 1:
                # Only a run can tell how costly the model is, so the smallest input goes first.
                smallest, *group = sorted(group, key=element_count)
                accepted = self._try([smallest], work)
                group = [smallest] if accepted and work.arithmetic > _COSTLY else [smallest, *group]
                accepted += self._try(group[1:], work)
            else:
                accepted = self._try(group, work)
            count += len(accepted)
            tries += bool(count)
            rank = (self.finite_share > 0.6, len(accepted) == len(group))
            if accepted and (best is None or rank > best[0]):
                best = rank, accepted, work.shared_by(len(accepted))
            # A group that is only partly accepted barely fits the model's windows, and shows too little of a fault.
            is_enough = count >= min(2, len(group)) and rank[1] and (rank[0] or bool(self._judge.missing))
            if is_enough or tries > _MORE_TRIES:
                break
        return best and Prober(generator, self._pair.candidate.graph_to_analyze, best[1], best[2], self._promises)

    def _probe(self, probes: list[Probe]) -> None:
        while probes:
            accepted = set(map(id, self._try([probe[0] for probe in probes])))
            probes = [probe[1:] for probe in probes if id(probe[0]) not in accepted and len(probe) > 1]

    def _reach_branches(self, generator: Generator, prober: Prober) -> None:
        if not self._has_unchecked_bodies():
            return
        for place, seed in enumerate(self._branch_recipes):  # The list grows as new branches are reached.
            if (
                place < _MOST_BRANCH_RECIPES
                and seed.dimensions is generator.dimensions
                and self._has_unchecked_bodies()
            ):
                self._try(prober.steered(seed))
        if not self._force_branches():
            return
        # A branch may need other sizes than the rest of the model does.
        settings = [{}, *prober.settings()[:_MOST_SETTINGS]]
        for group in generator.groups():
            smallest = min(group, key=element_count)
            accepted = self._try(
                [dataclasses.replace(smallest, settings={**smallest.settings, **each}) for each in settings]
            )
            if accepted and not (self._has_unchecked_bodies() and self._force_branches([accepted[0].feed()])):
                return

    def _has_unchecked_bodies(self) -> bool:
        if self.branches.exist:
            nonempty = self._empty_axes[False] - self._empty_axes[True]
            if self._promises.nonempty:
                nonempty = {(arg.name, axis) for arg in self._interface.inputs for axis in range(len(arg.shape))}
            self.branches.find_dead_and_twins(nonempty, one_size_per_name=self._promises.one_size_per_name)
            self.unchecked_bodies = self.branches.unchecked_bodies()
        return bool(self.unchecked_bodies)

    def _force_branches(self, feeds: Sequence[Feed] = ()) -> bool:
        """Run the bodies that no input chooses on the values at hand, and tell whether any is still unchecked."""
        if self.unchecked_bodies:
            self.branches.force_unreached(wanted=True)
            feeds = feeds or self._accepted_feeds
            self._compare(feeds, [False] * len(feeds), is_forced=True)
            self.branches.force_unreached(wanted=False)
        return self._has_unchecked_bodies()

    def _try(self, recipes: Sequence[Recipe], work: Work | None = None) -> list[Recipe]:
        """Compare on the recipes' inputs, and return the recipes that the original accepts."""
        if not recipes:
            return []
        accepted = self._compare([each.feed() for each in recipes], [each.is_extreme for each in recipes], work=work)
        for index, recipe in enumerate(recipes):
            axes = ((name, axis) for name, dims in recipe.shapes.items() for axis, size in enumerate(dims) if not size)
            self._empty_axes[index in accepted].update(axes)
        self._branch_recipes += (recipes[index] for index, is_new in accepted.items() if is_new)
        return [recipes[index] for index in accepted]

    def _compare(
        self,
        feeds: Iterable[Mapping[str, Any]],
        extreme: list[bool],
        *,
        work: Work | None = None,
        is_forced: bool = False,
    ) -> dict[int, bool]:
        """Return the places of the feeds that the original accepts, each with whether it reached a new branch."""
        checked = list(map(self._interface.checked, feeds))
        done = self._judge.compare(checked, extreme, work=work, is_forced=is_forced)
        reference, accepted = done.reference, {}
        self.refusal = self.refusal or next(iter(reference.failures.values()), None)
        for index in reference.live:
            self.finite_share = max(
                self.finite_share, _finite_share(reference.results(index)) if self.finite_share < 1 else 1
            )
            runs = (run for run in (reference, done.candidate) if run is not None)
            entered = {body for run in runs for body in run.records[index].entered}
            is_new = self.branches.note(entered, is_forced=is_forced) or not self._accepted_feeds
            accepted[index] = is_new and self.branches.exist
            if not is_forced and self.branches.exist and (is_new or len(self._accepted_feeds) < _FEEDS_FOR_FORCING):
                self._accepted_feeds.append(checked[index])
        return accepted


def _finite_share(results: Results) -> float:
    shares = [
        (float(np.isfinite(value).mean()) if is_inexact(value.dtype) else 1) if value.size else 0
        for value in ([] if isinstance(results, Failure) else results.values())
        if isinstance(value, np.ndarray)
    ]
    return sum(shares) / len(shares) if shares else 1
