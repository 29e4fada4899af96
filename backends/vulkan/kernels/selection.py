"""Picks each target's kernel: the cheapest of the configurations that the families offer it."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import replace
from typing import Any, Generic, TypeVar

from ..codegen.shader import Context
from ..targets import FLOOR, TARGETS, Target
from .base import Alternative

Configuration = TypeVar("Configuration", bound=Hashable)


class Family(ABC, Generic[Configuration]):
    """One way to compute one node. A configuration is a frozen dataclass, whose `str` is its name in the file."""

    @abstractmethod
    def configurations(self, target: Target) -> Iterable[Configuration]:
        """Those that are legal for this problem on the target. The floor's may need no feature."""

    @abstractmethod
    def cost(self, configuration: Configuration, target: Target) -> float:
        """Estimated seconds."""

    @abstractmethod
    def emit(self, configuration: Configuration) -> Alternative:
        """The code, which does not depend on the target."""

    def features(self, configuration: Configuration) -> tuple[str, ...]:
        """The schema's Features that a device needs for it."""
        return ()


Choice = tuple[Family[Any], Any]


def ranked(families: Sequence[Family[Any]], target: Target) -> list[Choice]:
    choices = [(family, configuration) for family in families for configuration in family.configurations(target)]
    return sorted(choices, key=lambda choice: choice[0].cost(choice[1], target))


def _picks(families: Sequence[Family[Any]], target: Target) -> list[Choice]:
    """The cheapest, and then the cheapest for a device that lacks a feature of those before."""
    picks: list[Choice] = []
    for family, configuration in ranked(families, target):
        needed = set(family.features(configuration))
        if not any(needed.issuperset(earlier.features(taken)) for earlier, taken in picks):
            picks.append((family, configuration))
    return picks


def _emit(choice: Choice, suits: tuple[Target, ...]) -> Alternative:
    family, configuration = choice
    alternative = family.emit(configuration)
    return replace(alternative, configuration=str(configuration), features=family.features(configuration), suits=suits)


def cheapest(families: Sequence[Family[Any]], context: Context, *, with_floor: bool = True) -> list[Alternative]:
    """An alternative for each pick of the plan's targets. With `with_floor`, the floor's comes last and suits all."""
    suited: dict[Choice, tuple[Target, ...]] = {}
    for target in context.targets:
        for choice in _picks(families, target) if target is not FLOOR else ():
            suited[choice] = (*suited.get(choice, ()), target)
    if with_floor:
        (last,) = _picks(families, FLOOR)
        suited.pop(last, None)
        suited[last] = TARGETS
    # A device takes the first that it can run, so those that need more go first.
    order = sorted(suited, key=lambda choice: -len(choice[0].features(choice[1])))
    return [_emit(choice, suited[choice]) for choice in order]
