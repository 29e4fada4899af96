"""Rewrites of a partition's FX graph, before it is lowered. Each may decline, and none is needed for correctness."""

from __future__ import annotations

from torch.export import ExportedProgram

from .batch_norm import fold_batch_norm
from .editor import Editor


def rewrite(program: ExportedProgram) -> None:
    editor = Editor(program)
    for step in (fold_batch_norm,):
        step(editor)
        editor.remove_unused()
