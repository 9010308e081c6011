"""Builds a tiny model of any `transformers` architecture, and checks what the probe makes of it.

The tests run a varied few, and benchmarks/sweep.py runs them all.
"""

import contextlib
import inspect
import math

import torch
import transformers
from transformers.models.auto import modeling_auto as auto

import normprobe

FAMILIES = {
    "causal": auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    "masked": auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
    "seq2seq": auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    "other": {
        "vit": "ViTForImageClassification",
        "swin": "SwinForImageClassification",
        "swinv2": "Swinv2ForImageClassification",
        "whisper": "WhisperForConditionalGeneration",
        "wav2vec2": "Wav2Vec2ForCTC",
    },
}
DEPTH, DECODER_DEPTH, VOCABULARY, LENGTH = 4, 3, 128, 16
MOST_PARAMETERS = 60_000_000

_DEPTHS = "num_hidden_layers n_layer n_layers num_layers encoder_layers num_encoder_layers depth"
_SIZES = {
    DECODER_DEPTH: "decoder_layers num_decoder_layers",
    64: "hidden_size n_embd d_model dim emb_dim embed_dim embedding_size word_embed_proj_dim "
    "pooler_hidden_size input_embedding_size output_embedding_size attention_hidden_size "
    "lru_width n_positions_embd",
    32: "intermediate_size n_inner d_ff dff d_inner ffn_dim encoder_ffn_dim decoder_ffn_dim "
    "hidden_dim moe_intermediate_size shared_expert_intermediate_size ffn_hidden_size dim_ff "
    "shared_intermediate_size expert_ffn_hidden_size intermediate_size_mlp feed_forward_size",
    4: "num_attention_heads n_head n_heads num_heads encoder_attention_heads num_key_value_heads "
    "decoder_attention_heads attention_heads num_encoder_attention_heads num_experts "
    "num_decoder_attention_heads num_local_experts n_routed_experts moe_num_experts",
    16: "head_dim d_kv d_head dim_head attention_head_size kv_lora_rank q_lora_rank v_head_dim "
    "index_head_dim qk_head_dim hidden_size_per_layer_input",
    8: "rotary_dim qk_rope_head_dim qk_nope_head_dim",
    2: "num_experts_per_tok num_experts_per_token moe_topk moe_k top_k_experts",
    1: "n_group topk_group first_k_dense_replace num_expert_group n_shared_experts num_codebooks "
    "index_n_heads index_kv_heads index_num_heads",
    0: "layerdrop encoder_layerdrop decoder_layerdrop num_kv_shared_layers "
    "num_nextn_predict_layers",
    VOCABULARY: "vocab_size src_vocab_size tgt_vocab_size decoder_vocab_size "
    "vocab_size_per_layer_input",
}
SIZES = {name: size for size, names in _SIZES.items() for name in names.split()}
SIZES |= dict.fromkeys(_DEPTHS.split(), DEPTH)
#: Some configs leave these to be told.
_UNSET = (
    "head_dim num_key_value_heads num_experts_per_tok n_routed_experts n_shared_experts "
    "index_n_heads index_kv_heads index_head_dim"
)
_MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 16, "mamba_d_state": 8, "mamba_chunk_size": 8}
_SWIN = {"depths": [2, 3], "num_heads": [2, 2], "image_size": 32, "window_size": 2, "embed_dim": 16}
#: What the general shrinking does not get right.
SPECIAL = {
    "bamba": {**_MAMBA, "attn_layer_indices": [1]},
    "dbrx": {
        "attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0},
        "ffn_config": {"hidden_size": 64, "ffn_hidden_size": 64, "moe_num_experts": 4},
    },
    "dory": {"n_input_layers": 1, "n_recurrent_layers": 2, "n_output_layers": 1},
    "esm": {"vocab_size": VOCABULARY, "pad_token_id": 1, "mask_token_id": 2},
    "hrm_text": {"H_cycles": 1, "L_cycles": 2, "num_layers_per_stack": None},
    "inkling2_loop_text": {
        "loop_layer_index_start": 1,
        "loop_layer_index_end": 3,
        "n_layers_per_attn_res_block": 1,
    },
    "falcon_h1": {**_MAMBA, "mamba_d_ssm": 128},
    "granitemoehybrid": {**_MAMBA, "layer_types": ["mamba", "attention"] * 2},
    "funnel": {"block_sizes": [2, 3]},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "luke": {"entity_vocab_size": 8},
    "mamba2": {"num_heads": 8, "n_groups": 1, "chunk_size": 8},
    "mimo_v2_flash": {"num_key_value_heads": 2},
    "reformer": {
        "attn_layers": ["local"] * DEPTH,
        "axial_pos_shape": [4, 4],
        "axial_pos_embds_dim": [32, 32],
    },
    "squeezebert": {"intermediate_size": 64},
    "swin": _SWIN,
    "swinv2": _SWIN,
    "vit": {"image_size": 32},
    "wav2vec2": {"conv_dim": [16] * 7, "mask_time_prob": 0},
    "whisper": {"max_source_positions": 8},
    "zaya": {"num_experts_per_tok": 1},
    "xmod": {"default_language": "en_XX"},
}


def _shrunk(settings, depth=None):
    """A config's dict, with every size that we know the name of made small."""
    depth = next((settings[k] for k in _DEPTHS.split() if settings.get(k)), depth)
    small = {}
    for key, value in settings.items():
        if key == "per_layer_config":
            continue
        if isinstance(value, dict) and (key.endswith("config") or key in ("encoder", "decoder")):
            value = _shrunk(value)
        elif key in SIZES and isinstance(value, int | float) and not isinstance(value, bool):
            value = SIZES[key]
        elif (
            key.endswith(("token_id", "_index")) and isinstance(value, int) and value >= VOCABULARY
        ):
            value = 2 if key[:3] in ("pad", "bos", "eos", "dec", "sep", "cls") else VOCABULARY - 1
        elif isinstance(value, list) and len(value) == depth:
            value = (value[:2] * 2)[:2] + (value[-2:] * 2)[:2]
        small[key] = value
    return small


def _settings(config):
    own = {k: v for k, v in vars(config).items() if not k.startswith("_")}
    nested = {
        k: v.to_dict() for k, v in own.items() if isinstance(v, transformers.PreTrainedConfig)
    }
    return own | nested


def candidates(family, name):
    """Tiny models to try, since some configs derive a size that others want to be told."""
    model_class = getattr(transformers, FAMILIES[family][name])
    default = model_class.config_class()
    small = _shrunk(_settings(default))
    changed = {k: v for k, v in small.items() if v != _settings(default)[k]}
    fewer = {k: v for k, v in changed.items() if not isinstance(v, list)}
    extra = {"is_decoder": True} if family == "causal" and "is_decoder" in small else {}
    for token in ("decoder_start_token_id", "pad_token_id"):
        if family != "masked" and small.get(token) is None:
            extra[token] = 0
    derived = {k: v for k, v in fewer.items() if "head_dim" not in k}
    told = changed | {k: SIZES[k] for k in _UNSET.split() if small.get(k, 0) is None}
    as_deep = {k: v for k, v in fewer.items() if k not in _DEPTHS.split()}
    for settings in (changed, fewer, derived, told, as_deep):
        with contextlib.suppress(Exception):
            config = model_class.config_class(**settings | extra | SPECIAL.get(name, {}))
            config.use_cache = False
            with torch.device("meta"):
                size = sum(p.numel() for p in model_class(config).parameters())
            if size <= MOST_PARAMETERS:
                torch.manual_seed(0)
                yield model_class(config).float().train(name == "reformer")  # or it has no backward


def loss_function(family, model):
    generator = torch.Generator().manual_seed(0)
    ids = torch.randint(5, 100, (2, LENGTH), generator=generator)
    batch = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    if family == "other":
        shape = {"pixel_values": (2, 3, 32, 32), "input_features": (2, 80, 16)}
        name = model.main_input_name
        batch = {name: torch.randn(shape.get(name, (2, 4000)), generator=generator)}
    if "decoder_input_ids" in inspect.signature(model.forward).parameters:
        batch["decoder_input_ids"] = ids[:, :9]

    def loss(model):
        logits = model(**batch).logits.flatten(0, -2)
        return torch.nn.functional.cross_entropy(logits, torch.arange(len(logits)) % 2)

    return loss


def tiny_model(family, name):
    """The model and its loss, or None if no tiny version runs without the probe."""
    with contextlib.suppress(Exception):
        for model in candidates(family, name):
            with contextlib.suppress(Exception):
                loss = loss_function(family, model)
                loss(model).backward()
                model.zero_grad()
                return model, loss
    return None


#: Models whose `num_hidden_layers` is not the number of blocks that a token passes through.
_UNROLLED = {
    "dory": lambda c: [c.num_hidden_layers + c.n_recurrent_layers * (c.n_recurrent_loops - 1)],
    "hrm_text": lambda c: [c.num_layers_per_stack * c.H_cycles * n for n in (c.L_cycles, 1)],
    "inkling2_loop_text": lambda c: [
        c.num_hidden_layers
        + (c.loop_layer_index_end - c.loop_layer_index_start) * (c.loop_num_passes - 1)
    ],
    "longcat_flash": lambda c: [c.num_layers],
}


def expected_depths(family, config):
    """From the config: the depth of each stack that a batch passes through."""
    if config.model_type in ("swin", "swinv2"):
        return list(config.depths)
    if config.model_type == "funnel":
        return [*config.block_sizes, config.num_decoder_layers]
    if config.model_type in _UNROLLED:
        return _UNROLLED[config.model_type](config)
    text = config.get_text_config() if "text_config" in config.sub_configs else config

    def first(holder, *names):
        return next((n for name in names if (n := getattr(holder, name, None))), None)

    own = first(text, "encoder_layers", "num_encoder_layers", "num_hidden_layers", "num_layers")
    decoder = first(text, "decoder_layers", "num_decoder_layers")
    if {"encoder", "decoder"} <= config.sub_configs.keys():
        return [
            side.get_text_config().num_hidden_layers for side in (config.encoder, config.decoder)
        ]
    if family == "causal":
        return [decoder or own]
    return [own, decoder or own] if getattr(text, "is_encoder_decoder", False) else [own]


def examine(family, model, loss):
    """The snapshot, the stacks that the batch passed through, and what is wrong with them."""
    run = normprobe.snapshot(model, loss)
    forward, backward = run.table("act_rms").at(0), run.table("act_grad_norm").at(0)
    used = [stack for stack in run.layout.stacks if any(b in forward for b in stack.blocks)]
    expected, found = expected_depths(family, model.config), [len(stack.blocks) for stack in used]
    if found != expected:
        return run, used, f"depths {found}, not {expected}"
    # Mllama runs these only on an image.
    skipped = getattr(model.config, "cross_attention_layers", None) or ()
    for block in (b for stack in used for i, b in enumerate(stack.blocks) if i not in skipped):
        if not math.isfinite(forward.get(block, math.nan) + backward.get(block, math.nan)):
            return run, used, f"no value for {block}"
    return run, used, None
