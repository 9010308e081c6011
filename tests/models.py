"""Tiny models for the tests: from other libraries, and in the styles that people write."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

VOCABULARY, WIDTH, DEPTH = 40, 16, 3


def hugging_face(kind, dropout=0.0, seed=0, **extra):
    import transformers as hf

    torch.manual_seed(seed)
    common = {"vocab_size": VOCABULARY, "bos_token_id": 1, "eos_token_id": 2, **extra}
    sizes = {
        "hidden_size": WIDTH,
        "num_hidden_layers": DEPTH,
        "num_attention_heads": 2,
        "intermediate_size": 2 * WIDTH,
        "initializer_range": 0.15,
    }
    drops = {"hidden_dropout_prob": dropout, "attention_probs_dropout_prob": dropout}
    if kind == "gpt2":
        sizes.pop("intermediate_size")
        drops = dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], dropout)
        return hf.GPT2LMHeadModel(hf.GPT2Config(use_cache=False, **sizes, **drops, **common))
    if kind in ("llama", "mixtral"):
        sizes |= {"num_key_value_heads": 1, "attention_dropout": dropout, "use_cache": False}
        if kind == "mixtral":
            return hf.MixtralForCausalLM(hf.MixtralConfig(num_local_experts=4, **sizes, **common))
        return hf.LlamaForCausalLM(hf.LlamaConfig(**sizes, **common))
    if kind == "bert":
        return hf.BertForMaskedLM(hf.BertConfig(**sizes, **drops, **common))
    if kind == "albert":
        return hf.AlbertForMaskedLM(hf.AlbertConfig(embedding_size=8, **sizes, **drops, **common))
    assert kind == "t5"
    config = hf.T5Config(
        d_model=WIDTH, num_layers=DEPTH, num_heads=2, d_kv=8, d_ff=32, dropout_rate=dropout,
        decoder_start_token_id=0, use_cache=False, **common,
    )  # fmt: skip
    return hf.T5ForConditionalGeneration(config)


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        q, k, v = self.qkv(x).unflatten(-1, (3, 2, -1)).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        return self.out(mixed.transpose(1, 2).flatten(2))


def feed_forward():
    return nn.Sequential(nn.Linear(WIDTH, 32), nn.GELU(), nn.Linear(32, WIDTH))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.ln_1, self.attn = nn.LayerNorm(WIDTH), Attention()
        self.ln_2, self.mlp = nn.LayerNorm(WIDTH), feed_forward()

    def forward(self, x):
        x = x + self.attn(self.ln_1(x))
        return x + self.mlp(self.ln_2(x))


class Gpt(nn.Module):
    """In the manner of nanoGPT. `run_block` says how a block is called."""

    def __init__(self, block=Block, depth=DEPTH, seed=0, run_block=None):
        super().__init__()
        torch.manual_seed(seed)
        self.wte = nn.Embedding(VOCABULARY, WIDTH)
        self.h = nn.ModuleList(block() for _ in range(depth))
        self.ln_f = nn.LayerNorm(WIDTH)
        self.lm_head = nn.Linear(WIDTH, VOCABULARY, bias=False)
        self.run_block = run_block

    def forward(self, ids, targets=None):
        x = self.wte(ids)
        for block in self.h:
            x = block(x) if self.run_block is None else self.run_block(block, x)
        logits = self.lm_head(self.ln_f(x))
        return logits, None if targets is None else token_loss(logits, targets)


def checkpointed(reentrant):
    return lambda block, x: checkpoint(block, x, use_reentrant=reentrant)


class TorchEncoder(nn.Module):
    """`torch.nn`'s own layers, behind the Hugging Face calling convention."""

    def __init__(self, dropout=0.0, seed=0, batch_first=False, norm_first=False):
        super().__init__()
        torch.manual_seed(seed)
        layer = nn.TransformerEncoderLayer(
            WIDTH, 2, 32, dropout, batch_first=batch_first, norm_first=norm_first
        )
        self.embed = nn.Embedding(VOCABULARY, WIDTH)
        nested = batch_first and not norm_first
        self.encoder = nn.TransformerEncoder(layer, DEPTH, enable_nested_tensor=nested)
        self.head = nn.Linear(WIDTH, VOCABULARY)
        self.batch_first = batch_first

    def forward(self, input_ids, attention_mask=None):
        x = self.embed(input_ids)
        padding = None if attention_mask is None else attention_mask == 0
        x = self.encoder(x if self.batch_first else x.transpose(0, 1), src_key_padding_mask=padding)
        return {"logits": self.head(x if self.batch_first else x.transpose(0, 1))}


def token_loss(logits, targets):
    return F.cross_entropy(logits.flatten(0, 1), targets.flatten())


def tokens(seed=0, batch=4, length=6):
    return torch.randint(
        3, VOCABULARY, (batch, length), generator=torch.Generator().manual_seed(seed)
    )


def train(model, optimizer, steps, first=0):
    """The textbook loop, for `Gpt`."""
    for step in range(first, first + steps):
        ids = tokens(step)
        model(ids, ids)[1].backward()
        optimizer.step()
        optimizer.zero_grad()


def value(run, metric, site="(model)", step=0):
    return run.table(metric).at(step)[site]


def reasons_for(run, site):
    return " | ".join(entry.reason for entry in run.unmeasured if entry.site == site)
