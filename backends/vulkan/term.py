"""The immutable, interned trees that index and value expressions are made of."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Hashable, Iterator, Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar

if TYPE_CHECKING:
    from .index import Axis, Index

T = TypeVar("T", bound="Term")


class _Interned(type):
    _instances: ClassVar[weakref.WeakValueDictionary[Hashable, Any]] = weakref.WeakValueDictionary()

    def __call__(cls, *fields: Any) -> Any:
        key = (cls, cls.identity(*fields))  # type: ignore[attr-defined]
        instance = _Interned._instances.get(key)
        if instance is None:
            instance = _Interned._instances.setdefault(key, super().__call__(*fields))
        return instance


class Term(metaclass=_Interned):
    """Terms built from equal fields are one object, so `is` compares them and they hash in constant time."""

    @staticmethod
    def identity(*fields: Any) -> Hashable:
        return fields

    @property
    def children(self) -> tuple[Term, ...]:
        return ()

    def rebuild(self, change: Callable[[Any], Any]) -> Term:
        """This term with `change` applied to each child, simplified anew."""
        return self

    @cached_property
    def axes(self) -> frozenset[Axis]:
        """The loop variables that the term depends on."""
        return frozenset().union(*(child.axes for child in self.children))

    @cached_property
    def reads_memory(self) -> bool:
        return any(child.reads_memory for child in self.children)

    @cached_property
    def depth(self) -> int:
        return 1 + max((child.depth for child in self.children), default=0)

    @cached_property
    def sort_key(self) -> tuple[Any, ...]:
        """A total order that depends on structure alone, so that shader text is reproducible."""
        return (type(self).__name__, self.label, tuple(child.sort_key for child in self.children))

    @property
    def label(self) -> Any:
        """What tells apart two terms of one class with the same children."""
        return 0

    def walk(self, kind: type[T]) -> Iterator[T]:
        """Each distinct subterm of a class, children before their parents."""
        seen: set[int] = set()

        def visit(term: Term) -> Iterator[T]:
            if id(term) not in seen:
                seen.add(id(term))
                for child in term.children:
                    yield from visit(child)
                if isinstance(term, kind):
                    yield term

        return visit(self)

    def contains(self, kind: type[Term]) -> bool:
        return next(self.walk(kind), None) is not None


def substitute(term: T, values: Mapping[Axis, Index]) -> T:
    """Replace axes by index expressions, all at once."""
    done: dict[int, Any] = {}

    def visit(part: Any) -> Any:
        if part.axes.isdisjoint(values):
            return part
        if id(part) not in done:
            done[id(part)] = values[part] if part in values else part.rebuild(visit)
        return done[id(part)]

    return visit(term)


def replace(term: T, replacement: Callable[[Any], Term | None]) -> T:
    """Rewrite bottom-up, wherever `replacement` returns a term."""
    done: dict[int, Any] = {}

    def visit(part: Term) -> Any:
        if id(part) not in done:
            changed = any([visit(child) is not child for child in part.children])  # noqa: C419
            rebuilt = part.rebuild(visit) if changed else part
            new = replacement(rebuilt)
            done[id(part)] = rebuilt if new is None else new
        return done[id(part)]

    return visit(term)
