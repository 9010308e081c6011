"""Finds stacks, blocks, roles and norm placement.

The module tree, or a checkpoint's names, proposes stacks (`parts`, `stacks`, `roles`). One
watched pass (`trace`) then shows what each block does (`dataflow`), and `survey` joins the two.
"""

from normprobe.structure.parts import Part, part_tree, strip_wrappers, wrapper_chain
from normprobe.structure.survey import Outline, Point, Survey, layout_from_names, outline_of
from normprobe.structure.trace import Node, Trace, main_tensor, tensors_in

__all__ = [
    "Node",
    "Outline",
    "Part",
    "Point",
    "Survey",
    "Trace",
    "layout_from_names",
    "main_tensor",
    "outline_of",
    "part_tree",
    "strip_wrappers",
    "tensors_in",
    "wrapper_chain",
]
