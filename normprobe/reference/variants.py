"""The table of normalization designs. To add one, add a row."""

from collections.abc import Callable
from difflib import get_close_matches
from functools import partial

from torch.nn.utils.parametrizations import spectral_norm, weight_norm

from normprobe.errors import NormProbeError
from normprobe.reference import norms, slots
from normprobe.reference.design import Slot, Variant
from normprobe.reference.slots import layer_norm, only


def _pre(norm: Slot) -> Callable[..., Variant]:
    return partial(Variant, in_norm=norm, final_norm=norm)


_pre_ln = _pre(layer_norm)
_post_ln = partial(Variant, post_norm=layer_norm)
_TAKASE = "Takase et al. 2022, arXiv:2206.00330"
_XU = "Xu et al. 2019, arXiv:1911.07013"

_ROWS = [
    _post_ln("post-ln", "LN(x + f(x))", "Vaswani et al. 2017, arXiv:1706.03762"),
    _pre_ln("pre-ln", "x + f(LN(x))", "Xiong et al. 2020, arXiv:2002.04745"),
    _pre_ln(
        "normformer",
        "Pre-LN with a gain per head, LN after self-attention and inside the FFN, FFN skip gain",
        "Shleifer et al. 2021, arXiv:2110.09456",
        head_scale=True,
        out_norm=only(layer_norm, "attention"),
        inner_norm=only(layer_norm, "ffn"),
        skip_scale=only(slots.learned_ones, "ffn"),
    ),
    _post_ln(
        "deepnorm",
        "LN(αx + f(x)), with branch weights drawn times β; α and β follow from the depth",
        "Wang et al. 2022, arXiv:2203.00555",
        skip_scale=slots.deepnorm_alpha,
        gain=slots.deepnorm_gain,
    ),
    _post_ln(
        "admin",
        "LN(ω⊙x + f(x)), with a learned ω that one profiling pass sets",
        "Liu et al. 2020, arXiv:2004.08249",
        skip_scale=slots.learned_ones,
        profiled=True,
    ),
    _post_ln("b2t", "Post-LN whose block input also joins the last sum", _TAKASE, wiring="b2t"),
    _post_ln(
        "b2t-rescaled",
        "b2t with every block matrix drawn times 1/√depth, as in the authors' code",
        _TAKASE,
        wiring="b2t",
        gain=slots.b2t_gain,
    ),
    _post_ln(
        "residual",
        "ResiDual: Post-LN, plus LN of the sum of the embedding and all branches at the end",
        "Xie et al. 2023, arXiv:2304.14802",
        wiring="dual",
        final_norm=layer_norm,
    ),
    _post_ln(
        "dlcl",
        "Post-LN where each block reads LN of a learned mix of all earlier outputs",
        "Wang et al. 2019, arXiv:1906.01787",
        wiring="dense",
    ),
    _pre(lambda place: norms.ScaleNorm(place.width))(
        "scalenorm",
        "x + f(g·x/‖x‖), with unit-length embeddings (FixNorm)",
        "Nguyen and Salazar 2019, arXiv:1910.05895",
        unit_embeddings=True,
    ),
    _pre(slots.rms_norm)(
        "rmsnorm", "x + f(γ⊙x/RMS(x))", "Zhang and Sennrich 2019, arXiv:1910.07467"
    ),
    _pre(lambda place: norms.CompressedRMSNorm())(
        "pre-crmsnorm",
        "Pre-RMSNorm on a zero-mean stream that is stored in d − 1 numbers",
        "Jiang et al. 2023, arXiv:2305.14858",
        compressed=True,
    ),
    _pre(lambda place: norms.AdaNorm())(
        "adanorm", "pre-norm with 2(1 − y/10)⊙y of the normalized y, the bracket detached", _XU
    ),
    _pre(lambda place: norms.SimpleNorm())("ln-simple", "Pre-LN without gain or bias", _XU),
    _pre(lambda place: norms.SimpleNorm(detach_mean=True, detach_std=True))(
        "detachnorm", "ln-simple with μ and σ constant in the backward pass", _XU
    ),
    Variant(
        "res-post-norm",
        "x + LN(f(x)) with LN gains that start at 0, and scaled cosine attention",
        "Liu et al. 2021, arXiv:2111.09883",
        out_norm=slots.zeroed_layer_norm,
        final_norm=layer_norm,
        attention_logits="cosine",
    ),
    _pre_ln(
        "layer-drop",
        "Pre-LN that skips blocks in training, more often the later the block and the step",
        "Zhang and He 2020, arXiv:2010.13369",
        wiring="drop",
    ),
    _pre_ln(
        "gpt2-init",
        "Pre-LN with each branch's last matrix drawn times 1/√(number of branches)",
        "Radford et al. 2019, Language Models are Unsupervised Multitask Learners",
        gain=slots.gpt2_gain,
    ),
    _pre(lambda place: norms.TokenBatchNorm(place.width))(
        "batchnorm",
        "pre-norm with statistics of each channel over batch and time",
        "Ioffe and Szegedy 2015, arXiv:1502.03167",
        leaks=True,
    ),
    _pre(slots.group_norm)(
        "groupnorm",
        "pre-norm with statistics of 4 groups of channels within each token",
        "Wu and He 2018, arXiv:1803.08494",
    ),
    _pre(lambda place: norms.SequenceInstanceNorm(place.width, affine=True))(
        "instancenorm",
        "pre-norm with statistics of each channel over the time of one sequence",
        "Ulyanov et al. 2016, arXiv:1607.08022",
        leaks=True,
    ),
    _pre_ln(
        "weightnorm",
        "Pre-LN with each row of each block matrix stored as g·v/‖v‖",
        "Salimans and Kingma 2016, arXiv:1602.07868",
        reparametrize=weight_norm,
    ),
    _pre_ln(
        "spectralnorm",
        "Pre-LN with each block matrix divided by its largest singular value",
        "Miyato et al. 2018, arXiv:1802.05957",
        reparametrize=spectral_norm,
    ),
    _pre_ln(
        "peri-ln", "x + LN(f(LN(x)))", "Kim et al. 2025, arXiv:2502.02732", out_norm=layer_norm
    ),
    _pre_ln(
        "sub-ln",
        "Pre-LN with LN before the last matrix of self-attention and FFN, and a larger init",
        "Wang et al. 2022, arXiv:2210.06423",
        inner_norm=only(layer_norm, "attention", "ffn"),
        gain=slots.sub_ln_gain,
    ),
    _pre_ln(
        "mix-ln",
        "Post-LN in the lowest quarter of the blocks, Pre-LN above",
        "Li et al. 2024, arXiv:2412.13795",
        post_norm=slots.mix_ln(lower=True),
        in_norm=slots.mix_ln(lower=False),
    ),
    _pre_ln(
        "layernorm-scaling",
        "x + f(LN(x)/√l) in the l-th block",
        "Sun et al. 2025, arXiv:2502.05795",
        in_norm=slots.depth_scaled_layer_norm,
    ),
    _pre_ln(
        "qk-norm",
        "Pre-LN with LN on each head's queries and keys",
        "Dehghani et al. 2023, arXiv:2302.05442",
        qk_norm=layer_norm,
    ),
    Variant(
        "rezero",
        "x + a·f(x) with no norm; one learned a for each block, which starts at 0",
        "Bachlechner et al. 2020, arXiv:2003.04887",
        branch_scale=lambda place: norms.Scale(0.0, ()),
        shared_branch_scale=True,
    ),
    _pre_ln(
        "layerscale",
        "x + λ⊙f(LN(x)), with a learned λ that starts at 0.1 or less",
        "Touvron et al. 2021, arXiv:2103.17239",
        branch_scale=slots.layer_scale,
    ),
    _pre(lambda place: norms.DynamicTanhNorm(place.width))(
        "dyt", "x + f(γ⊙tanh(αx) + β)", "Zhu et al. 2025, arXiv:2503.10622"
    ),
]

VARIANTS: dict[str, Variant] = {variant.name: variant for variant in _ROWS}


def find_variant(name: str) -> Variant:
    if name.lower() not in VARIANTS:
        close = get_close_matches(name.lower(), VARIANTS, n=1)
        hint = f" Did you mean {close[0]}?" if close else ""
        raise NormProbeError(f"No variant {name!r}.{hint} `normprobe variants` lists them.")
    return VARIANTS[name.lower()]
