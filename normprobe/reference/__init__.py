"""One small Transformer, and a table of normalization designs for it.

    model = Transformer("deepnorm", Config(stack="encoder-decoder", depth=18, width=128))
    logits = model(tokens, source)

It knows nothing of the probe, has no dropout, and never draws from the global RNG.
"""

from normprobe.reference.config import STACK_KINDS, Config, StackKind
from normprobe.reference.convert import convert_pre_ln
from normprobe.reference.design import Place, Variant
from normprobe.reference.model import Transformer
from normprobe.reference.presets import PRESETS, Preset
from normprobe.reference.variants import VARIANTS, find_variant

__all__ = [
    "PRESETS",
    "STACK_KINDS",
    "VARIANTS",
    "Config",
    "Place",
    "Preset",
    "StackKind",
    "Transformer",
    "Variant",
    "convert_pre_ln",
    "find_variant",
]
