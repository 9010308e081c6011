"""The catalogue of metrics. A name outside it is a scalar that the user logged."""

from dataclasses import dataclass
from typing import Literal

Tier = Literal["pulse", "full", "detail", "series", "derived"]


@dataclass(frozen=True)
class Metric:
    label: str
    tier: Tier
    formula: str
    #: Pooled over the parameters of a block and of the model as an Lp norm with this p.
    pool: Literal[1, 2] | None = None


METRICS: dict[str, Metric] = {
    "loss": Metric("loss", "pulse", "mean over micro-batches and ranks"),
    "lr": Metric("learning rate", "pulse", "the largest among the parameter groups"),
    "skipped": Metric("skipped by the scaler", "pulse", "1 if a GradScaler skipped the step"),
    "loss_scale": Metric("loss scale", "pulse", "the GradScaler's scale, already divided out"),
    "grad_norm": Metric("gradient norm", "pulse", "‖g‖₂, unscaled and before clipping", 2),
    "act_rms": Metric("activation RMS", "pulse", "√mean(x²) over real tokens"),
    "act_max": Metric("largest activation", "pulse", "max abs(x) over real tokens"),
    "pad_nonfinite": Metric(
        "non-finite padding", "pulse", "padded positions that hold a NaN or inf; no row if none"
    ),
    "param_norm": Metric("parameter norm", "full", "‖θ‖₂ before the update", 2),
    "update_norm": Metric("update norm", "full", "‖θ after − θ before‖₂", 2),
    "act_grad_norm": Metric("activation gradient norm", "full", "‖∂loss/∂x‖₂ over real tokens"),
    "clip_factor": Metric("clip factor", "full", "‖g‖₂ at the update over ‖g‖₂ after backward"),
    "expert_grad_norm": Metric("expert gradient norm", "full", "‖g‖₂ of one stacked expert"),
    "grad_l1": Metric("gradient L1 norm", "detail", "Σ abs(g)", 1),
    "act_median": Metric("median activation", "detail", "median of abs(x) rounded to bfloat16"),
    "act_kurtosis": Metric("activation kurtosis", "detail", "mean(x⁴) / mean(x²)²"),
    "block_cosine": Metric(
        "input-output cosine", "detail", "mean over tokens of cos(block input, block output)"
    ),
    "token_similarity": Metric(
        "token similarity", "detail", "mean cosine between two different tokens of a sequence"
    ),
    "norm_in_rms": Metric("RMS entering the norm", "detail", "√mean(x²) of a norm's input"),
    "norm_in_grad_norm": Metric(
        "gradient before the norm", "detail", "‖∂loss/∂x‖₂ of a norm's input, by all its uses"
    ),
    "norm_out_grad_norm": Metric(
        "gradient after the norm", "detail", "‖∂loss/∂y‖₂ of a norm's output"
    ),
    "attn_logit_max": Metric(
        "largest attention logit", "detail", "max over heads, real queries and visible keys"
    ),
    "attn_entropy": Metric(
        "attention entropy", "detail", "−Σ A ln A in nats, mean over heads and real queries"
    ),
    "row_norm_min": Metric(
        "smallest row norm", "detail", "over an embedding's rows, `padding_idx` left out"
    ),
    "row_norm_median": Metric("median row norm", "detail", "over an embedding's rows"),
    "used_row_norm_min": Metric(
        "smallest used row norm", "detail", "over the rows that the step's real tokens looked up"
    ),
    "distance": Metric("distance moved", "series", "‖θ − θ at the previous checkpoint‖₂", 2),
    "skip_distance": Metric(
        "distance over two checkpoints", "series", "‖θ − θ two checkpoints earlier‖₂", 2
    ),
    "adapter_norm": Metric(
        "LoRA update norm", "series", "‖scale · B·A‖₂ of a LoRA pair, at its `lora_B`", 2
    ),
    "batch_loss": Metric(
        "loss on the fixed batch", "series", "kept apart where `loss` is the one a Trainer logged"
    ),
    "grad_rms": Metric("gradient RMS", "derived", "`grad_norm` / √elements"),
    "param_rms": Metric("parameter RMS", "derived", "`param_norm` / √elements"),
    "update_ratio": Metric(
        "update / parameter norm", "derived", "`update_norm` / `param_norm`; no row if that is 0"
    ),
    "branch_ratio": Metric(
        "branch / stream RMS", "derived", "a branch's `act_rms` over its block's"
    ),
}


def metric_label(name: str) -> str:
    return METRICS[name].label if name in METRICS else name
