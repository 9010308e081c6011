"""Tiny models of many families, and batches for them. Nothing here uses normprobe's discovery."""

import math
from dataclasses import dataclass, field
from functools import cache
from typing import Any, Literal

import torch
import transformers
from torch import Tensor, nn

from normprobe.checkpoints.text import read_text

VOCABULARY, WIDTH, DEPTH, HEADS, BATCH, LENGTH, MASK = 128, 48, 4, 4, 8, 24, 3
Task = Literal["causal", "masked", "seq2seq", "images", "classes"]

AUTO = {
    "causal": "AutoModelForCausalLM",
    "masked": "AutoModelForMaskedLM",
    "seq2seq": "AutoModelForSeq2SeqLM",
    "images": "AutoModelForImageClassification",
    "classes": "AutoModelForSequenceClassification",
}
_SHAPE = {
    "vocab_size": VOCABULARY,
    "hidden_size": WIDTH,
    "num_hidden_layers": DEPTH,
    "num_attention_heads": HEADS,
    "intermediate_size": 2 * WIDTH,
    "max_position_embeddings": 64,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_GROUPED = {"num_key_value_heads": 2, "head_dim": WIDTH // HEADS}
_ROUTED = {"num_key_value_heads": 2, "num_experts_per_tok": 2, "output_router_logits": True}
_BART = {
    "decoder_layers": DEPTH,
    "decoder_attention_heads": HEADS,
    "encoder_ffn_dim": 2 * WIDTH,
    "decoder_ffn_dim": 2 * WIDTH,
    "decoder_start_token_id": 1,
}
_T5 = {"d_kv": 12, "d_ff": 2 * WIDTH, "num_decoder_layers": DEPTH, "decoder_start_token_id": 0}
_IMAGES = {"image_size": 16, "patch_size": 4, "num_labels": 10}


@dataclass(frozen=True)
class Family:
    """A transformers model type. `blocks` names the stack in which faults are planted."""

    name: str
    task: Task
    blocks: str
    #: The last matrix of a block's feed-forward branch, where it is a module of its own.
    ffn_out: str | None
    config: dict[str, Any] = field(default_factory=dict)
    #: Whether a norm bounds the stream or each branch, and whether one bounds queries and keys.
    bounded_stream: bool = False
    qk_norm: bool = False

    def build(self, task: Task | None = None) -> nn.Module:
        if self.name == "torch":
            return TorchLM()
        config = transformers.AutoConfig.for_model(self.name, **_SHAPE, **self.config)
        config.use_cache = False
        return getattr(transformers, AUTO[task or self.task]).from_config(config).train()


_LAYERS, _DOWN, _DENSE = "model.layers", "mlp.down_proj", "output.dense"
CALIBRATION = [
    Family("gpt2", "causal", "transformer.h", "mlp.c_proj"),
    Family("torch", "causal", "encoder.layers", "linear2"),
    Family("bert", "masked", "bert.encoder.layer", _DENSE, bounded_stream=True),
    Family("mixtral", "causal", _LAYERS, None, {**_ROUTED, "num_local_experts": 4}),
    Family("t5", "seq2seq", "decoder.block", "layer.2.DenseReluDense.wo", _T5),
]
REVISION = [
    Family("llama", "causal", _LAYERS, _DOWN, _GROUPED),
    Family("gpt_neox", "causal", "gpt_neox.layers", "mlp.dense_4h_to_h"),
    Family("olmo2", "causal", _LAYERS, _DOWN, bounded_stream=True, qk_norm=True),
    Family("bart", "seq2seq", "model.decoder.layers", "fc2", _BART, bounded_stream=True),
    Family("olmoe", "causal", _LAYERS, None, {**_ROUTED, "num_experts": 6}, qk_norm=True),
    Family("vit", "images", "vit.layers", "mlp.fc2", _IMAGES),
]
_OPT = {"ffn_dim": 2 * WIDTH, "word_embed_proj_dim": WIDTH}
_DISTILBERT = {"hidden_dim": 2 * WIDTH}
_QWEN = {**_ROUTED, **_GROUPED, "num_experts": 4, "moe_intermediate_size": 2 * WIDTH}
HELD_OUT = [
    Family("gemma2", "causal", _LAYERS, _DOWN, _GROUPED, bounded_stream=True),
    Family("opt", "causal", "model.decoder.layers", "fc2", _OPT),
    Family("phi", "causal", _LAYERS, "mlp.fc2"),
    Family("distilbert", "masked", "distilbert.transformer.layer", "ffn.lin2", _DISTILBERT, True),
    Family("pegasus", "seq2seq", "model.decoder.layers", "fc2", _BART),
    Family("qwen3_moe", "causal", _LAYERS, None, _QWEN, qk_norm=True),
    Family("dinov2", "images", "dinov2.encoder.layer", "mlp.fc2", _IMAGES),
]
#: The rules were set on the first and revised on the second. They owe nothing to the third.
SETS = {"calibration": CALIBRATION, "revision": REVISION, "held-out": HELD_OUT}


class TorchLM(nn.Module):
    """A Pre-LN language model from torch's own layers. Its loss is computed outside it."""

    def __init__(self) -> None:
        super().__init__()
        self.tokens = nn.Embedding(VOCABULARY, WIDTH)
        self.positions = nn.Embedding(LENGTH, WIDTH)
        layer = nn.TransformerEncoderLayer(WIDTH, HEADS, 96, batch_first=True, norm_first=True)
        self.encoder = nn.TransformerEncoder(layer, DEPTH, nn.LayerNorm(WIDTH), False)
        self.head = nn.Linear(WIDTH, VOCABULARY)

    def forward(self, input_ids: Tensor) -> Tensor:
        mask = nn.Transformer.generate_square_subsequent_mask(LENGTH)
        stream = self.tokens(input_ids) + self.positions.weight
        return self.head(self.encoder(stream, mask, is_causal=True))


@cache
def _characters() -> Tensor:
    return torch.tensor(list(read_text(None).encode("ascii", "ignore")))


def batch_loss(
    model: nn.Module, task: Task, tokens: Tensor | None = None, mask: int = MASK, size: int = BATCH
) -> Tensor:
    """The loss on a random batch of `tokens`, by default the characters of Python's manual."""
    if task == "images":
        labels = torch.randint(10, (size,))
        side = torch.linspace(0, math.pi, model.config.image_size)
        stripes = torch.sin((labels[:, None, None, None] + 1) * side)
        images = stripes + 2 * torch.randn(size, 3, len(side), len(side))
        return model(pixel_values=images.to(model.dtype), labels=labels).loss
    tokens = _characters() if tokens is None else tokens
    ids = tokens[torch.randint(len(tokens) - LENGTH, (size, 1)) + torch.arange(LENGTH)]
    if isinstance(model, TorchLM):
        logits = model(ids)[:, :-1].float()
        return nn.functional.cross_entropy(logits.flatten(0, 1), ids[:, 1:].flatten())
    if task == "masked":
        hidden = torch.rand(ids.shape) < 0.15
        hidden[:, LENGTH // 2] = True
        return model(input_ids=ids.masked_fill(hidden, mask), labels=ids.where(hidden, -100)).loss
    if task == "seq2seq":
        source, target = ids.chunk(2, dim=1)
        return model(input_ids=source.contiguous(), labels=target.contiguous()).loss
    if task == "classes":
        # An easy task with a few wrong labels: the loss nears 0, and hard batches stand out.
        labels = torch.randint(2, (size,))
        ids = ids.where(labels[:, None] == 0, ids.flip(1) % 32 + 64)
        return model(input_ids=ids, labels=labels ^ (torch.rand(size) < 0.003)).loss
    return model(input_ids=ids, labels=ids).loss
