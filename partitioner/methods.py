"""What the methods that are lowered together do with their buffers.

ExecuTorch shows a partitioner one method at a time, and each method may have its own partitioner. But it calls
`transform_for_pre_decomposition` for every method before it partitions any, so those calls make up one program.
"""

from __future__ import annotations

import threading
from collections import Counter
from dataclasses import dataclass
from weakref import WeakKeyDictionary

from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind

from ..backend.lowering.states import cannot_share
from .aliases import Aliases, written_targets

_gathering = threading.local()


@dataclass(frozen=True)
class _Uses:
    used: set[str]
    written: set[str]
    shares_state: bool


class Methods:
    def __init__(self) -> None:
        # Weak, so that the methods of a lowering that failed do not count in the next.
        self._uses: WeakKeyDictionary[ExportedProgram, _Uses] = WeakKeyDictionary()

    @staticmethod
    def join(program: ExportedProgram, *, shares_state: bool) -> Methods:
        """Adds a method to those that this thread is about to partition."""
        if getattr(_gathering, "methods", None) is None:
            _gathering.methods = Methods()
        methods: Methods = _gathering.methods
        methods._add(program, shares_state)
        return methods

    @staticmethod
    def close() -> None:
        _gathering.methods = None

    def _add(self, program: ExportedProgram, shares_state: bool) -> None:
        if any(known.state_dict is program.state_dict for known in self._uses):
            return  # the same method, as an earlier partitioner has transformed it
        read = {node.name for node in program.graph.find_nodes(op="placeholder") if node.users}
        stored = (spec for spec in program.graph_signature.input_specs if spec.kind is not InputKind.USER_INPUT)
        written = written_targets(program, Aliases(program.graph_module))
        used = {str(spec.target) for spec in stored if spec.arg.name in read}
        self._uses[program] = _Uses(used | written, written, shares_state)

    def __len__(self) -> int:
        return len(self._uses)

    def shared_states(self) -> set[str]:
        """The buffers that one method writes and another uses, where they set share_state."""
        users = Counter(name for uses in self._uses.values() for name in uses.used)
        common = {name for uses in self._uses.values() for name in uses.written if users[name] > 1}
        for name in sorted(common):
            if len({uses.shares_state for uses in self._uses.values() if name in uses.used}) > 1:
                raise cannot_share(name, "not every method that uses it sets that option")
        return {name for uses in self._uses.values() if uses.shares_state for name in uses.used & common}
