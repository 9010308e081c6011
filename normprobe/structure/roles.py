"""Roles guessed from names. What a watched pass shows takes precedence."""

import re

from torch import nn

from normprobe.record import Role
from normprobe.structure.parts import Part

_INSIDE: dict[Role, str] = {
    "cross_attention": r"cross|enc(oder)?_?(dec)?_?att|multihead_attn|src_attn|xattn",
    "attention": r"attn|attention|(^|\.)(att|mha|qkv|[qkvo]_proj|w[qkvo]|query|key|value)(\.|$)",
    "ffn": r"mlp|ffn|feed_?forward|moe|expert|dense.*dense|intermediate"
    r"|(^|\.)(ff\d?|fc\d|linear\d|w\d|output|up|down)(\.|_|$)",
}
_HEAD = re.compile(
    r"head|classifier|unembed|embed_out|logits|generator|predictions|pred_layer|vocab_proj"
    r"|(^|\.)(cls|score|qa_outputs|proj_out|out|output|output_layer|output_projection)(\.|$)"
)
_EMBEDDING = re.compile(r"emb|(^|\.)(wte|wpe|shared|cls_token)(\.|$)")


def role_inside_block(path: str) -> Role:
    """`path` starts below the block."""
    matches = (role for role, words in _INSIDE.items() if re.search(words, path.lower()))
    return next(matches, "other")


def role_outside_blocks(path: str, part: Part) -> Role:
    if isinstance(part.module, nn.Embedding):
        return "embedding"
    if _HEAD.search(path.lower()):
        return "head"
    return "embedding" if _EMBEDDING.search(path.lower()) else "other"
