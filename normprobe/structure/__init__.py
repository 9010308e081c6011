"""Finds stacks, blocks, roles and norm placement.

The module tree, or a checkpoint's names, proposes stacks (`parts`, `stacks`, `roles`). One
watched pass (`trace`) then shows what each block does (`dataflow`), and `survey` joins the two.
"""

from normprobe.structure.parts import Part, strip_wrappers, wrapper_chain
from normprobe.structure.streams import FIRST, leave_block, stream_terms
from normprobe.structure.survey import Outline, Point, Survey, layout_from_names, outline_of
from normprobe.structure.trace import PRODUCTS, Trace, is_join, main_tensor, op_name, tensors_in

__all__ = [
    "FIRST",
    "PRODUCTS",
    "Outline",
    "Part",
    "Point",
    "Survey",
    "Trace",
    "is_join",
    "layout_from_names",
    "leave_block",
    "main_tensor",
    "op_name",
    "outline_of",
    "stream_terms",
    "strip_wrappers",
    "tensors_in",
    "wrapper_chain",
]
