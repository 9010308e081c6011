"""A varied part of the sweep. Placements and branches were read from each model's source."""

import pytest
import torch
import transformers
from architectures import examine, tiny_model
from twin import assert_matches, expected_values

from normprobe import snapshot

PLAIN, DECODER = "attention ffn", "attention cross_attention ffn"
EXPECTED = {
    ("causal", "gpt2"): [("pre", PLAIN)],
    ("causal", "openai-gpt"): [("post", PLAIN)],
    ("causal", "gemma2"): [("sandwich", PLAIN)],
    ("causal", "olmo2"): [("branch-output", PLAIN)],
    ("causal", "gptj"): [("pre", PLAIN)],  # side by side, under one norm
    ("causal", "gpt_neox_japanese"): [("pre", PLAIN)],  # attention by baddbmm
    ("causal", "granitemoe"): [("pre", PLAIN)],  # experts combined by a sum
    ("causal", "mamba"): [("pre", "other")],
    # Its fifth branch has identity experts, which makes that one part of the skip path.
    ("causal", "longcat_flash"): [("pre", "attention attention ffn ffn")],
    ("masked", "bert"): [("post", PLAIN)],
    ("masked", "albert"): [("post", PLAIN)],  # one block, called four times
    ("masked", "xlm"): [("post", PLAIN)],  # a list for each sub-layer
    ("masked", "roberta-prelayernorm"): [("pre", PLAIN)],
    ("seq2seq", "t5"): [("pre", PLAIN), ("pre", DECODER)],
    ("seq2seq", "bart"): [("post", PLAIN), ("post", DECODER)],
    ("other", "vit"): [("pre", PLAIN)],
    ("other", "swin"): [("pre", PLAIN)] * 2,
    ("other", "swinv2"): [("branch-output", PLAIN)] * 2,
    ("other", "whisper"): [("pre", PLAIN), ("pre", DECODER)],
    ("other", "wav2vec2"): [("post", PLAIN)],
}


def branches(run, stack):
    sites = [s for s in run.layout.of_kind("module") if (s.stack, s.block) == (stack.name, 1)]
    return " ".join(sorted(site.role for site in sites if site.role != "norm"))


@pytest.mark.parametrize(("family", "name"), EXPECTED)
def test_depth_placement_and_branches(family, name):
    run, stacks, problem = examine(family, *tiny_model(family, name))
    assert problem is None
    assert [(s.placement, branches(run, s)) for s in stacks] == EXPECTED[family, name]


def test_a_multimodal_model_has_a_stack_for_each_tower():
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
    config = transformers.LlavaConfig(
        vision_config=transformers.CLIPVisionConfig(
            num_hidden_layers=2, image_size=8, patch_size=4, **sizes
        ),
        text_config=transformers.LlamaConfig(num_hidden_layers=3, vocab_size=40, **sizes),
        image_token_index=39,
        vision_feature_layer=-1,
    )
    model = transformers.LlavaForConditionalGeneration(config)
    ids, image = torch.tensor([[39] * 4 + [5, 6, 7]]), torch.randn(1, 3, 8, 8)

    def loss(model):
        return model(input_ids=ids, pixel_values=image.to(model.dtype), labels=ids).loss

    run = snapshot(model, loss)
    assert [(len(s.blocks), s.placement) for s in run.layout.stacks] == [(2, "pre"), (3, "pre")]
    assert_matches(run, 0, expected_values(model, loss, run.layout))
