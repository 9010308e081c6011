"""Gradients and activations of checkpoints whose model can be built."""

import json
import math
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from checkpoints.specimens import assert_norms, gpt, llama, norm
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from normprobe import NormProbeError, diagnose
from normprobe.checkpoints import Request, inspect_model, inspection
from normprobe.checkpoints.models import losses
from normprobe.checkpoints.models.inputs import Corpus, Materials
from normprobe.checkpoints.models.tasks import choose_task
from normprobe.record import MODEL

BERT = {
    "hidden_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "intermediate_size": 32,
}
TEXT = BERT | {"vocab_size": 64, "max_position_embeddings": 40}
VISION = BERT | {"image_size": 16, "patch_size": 4}
T5 = {"d_model": 16, "d_kv": 8, "d_ff": 32, "num_layers": 2, "num_heads": 2, "vocab_size": 64}
BART = {"d_model": 16, "vocab_size": 64, "pad_token_id": 1, "decoder_start_token_id": 2} | {
    f"{side}_{key}": value
    for side in ("encoder", "decoder")
    for key, value in {"layers": 2, "attention_heads": 2, "ffn_dim": 32}.items()
}
WHISPER = BART | {
    "num_mel_bins": 8,
    "max_source_positions": 20,
    "bos_token_id": 2,
    "eos_token_id": 3,
}
WAV2VEC = BERT | {"conv_dim": (8, 8), "conv_stride": (20, 20), "conv_kernel": (20, 20)}
GPT2 = {"n_embd": 16, "n_layer": 2, "n_head": 2, "vocab_size": 64, "n_positions": 32}
MAE = VISION | {f"decoder_{key}": value for key, value in BERT.items()}
CLIP = {"text_config": TEXT | {"eos_token_id": 3, "bos_token_id": 2}, "vision_config": VISION}


def inspect(*sources, **options):
    return inspect_model(Request([str(source) for source in sources], **options))


def saved(folder, name, settings):
    torch.manual_seed(0)
    model_class = getattr(transformers, name)
    model = model_class(model_class.config_class(**settings))
    model.save_pretrained(folder)
    return model.eval()


def save_tokenizer(folder):
    special = ["[UNK]", "[PAD]", "[CLS]", "[SEP]", "[MASK]", *(f"<extra_id_{n}>" for n in range(6))]
    words = [*special, "the", "a", "of", "is", "in", ".", ","]
    core = Tokenizer(models.WordLevel({word: n for n, word in enumerate(words)}, "[UNK]"))
    core.pre_tokenizer = pre_tokenizers.Whitespace()
    core.post_processor = processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core, mask_token="[MASK]")
    tokenizer.save_pretrained(folder)


def assert_gradients(run, step, model, loss):
    """Against the same model in float64, and the loss that its library computes."""
    loss(model.double().eval()).backward()
    expected = {name: norm(p.grad) for name, p in model.named_parameters() if p.grad is not None}
    measured = run.table("grad_norm").at(step)
    assert {name: measured[name] for name in expected} == pytest.approx(expected, 1e-3, 1e-7)
    assert measured[MODEL] == pytest.approx(math.hypot(*expected.values()), 1e-4)


def next_token_loss(model):
    ids = Corpus.read(None).rows(4, 128, 64)
    return model(input_ids=ids, labels=ids).loss


@pytest.mark.parametrize(
    ("name", "settings", "loss", "synthetic"),
    [
        ("GPT2LMHeadModel", GPT2, "Next-token loss on 4 × 30 tokens", False),
        ("GPT2Model", GPT2, "Next-token loss through the tied embedding", False),
        ("BertForMaskedLM", TEXT, "Masked-token", False),
        ("BertForPreTraining", TEXT, "Masked-token", False),
        ("BertModel", TEXT, "Contrastive", False),
        ("BertForSequenceClassification", TEXT, "random labels", True),
        ("BertForSequenceClassification", TEXT | {"num_labels": 1}, "random labels", True),
        ("BertForQuestionAnswering", TEXT, "random labels", True),
        ("T5ForConditionalGeneration", T5, "Span-corruption", False),
        ("T5EncoderModel", T5, "Contrastive", False),
        ("T5Model", T5, "Contrastive", False),
        ("ViTForImageClassification", VISION, "synthetic 16 × 16 images", True),
        ("ViTModel", VISION, "Contrastive", True),
        ("ViTMAEForPreTraining", MAE, "own pretraining loss", True),
        ("CLIPModel", CLIP, "Image-text contrastive", True),
        ("WhisperForConditionalGeneration", WHISPER, "synthetic speech", True),
        ("Wav2Vec2ForCTC", WAV2VEC, "CTC", True),
        ("Wav2Vec2Model", WAV2VEC, "Contrastive", True),
    ],
)
def test_each_kind_of_model_gets_a_loss_that_suits_it(tmp_path, name, settings, loss, synthetic):
    model = saved(tmp_path, name, settings)
    save_tokenizer(tmp_path)
    run = inspect(tmp_path)
    assert loss in run.info.data, run.info.notes
    assert run.info.model == name
    assert any("synthetic" in note for note in run.info.notes) == synthetic
    assert_norms(run, model.named_parameters())
    blocks = [block for stack in run.layout.stacks for block in stack.blocks]
    assert len(blocks) >= 2
    for metric in ("grad_norm", "act_rms"):
        assert (run.table(metric, blocks).values > 0).all()
    assert not [finding for finding in diagnose(run) if finding.id == "disconnected"]


def test_without_a_tokenizer_the_batch_is_called_synthetic(tmp_path):
    saved(tmp_path, "BartForConditionalGeneration", BART)
    assert inspect(tmp_path).info.data.startswith(
        "Denoising sequence-to-sequence loss on 4 × 128 synthetic"
    )


def test_a_model_trained_on_pairs_gets_two_segments(tmp_path):
    model = saved(tmp_path, "AlbertForMaskedLM", TEXT)
    save_tokenizer(tmp_path)
    corpus = Corpus.read(None)
    corpus.tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path)
    batch = {}
    model.register_forward_pre_hook(lambda _, __, given: batch.update(given), with_kwargs=True)
    choose_task(model, Materials(corpus, seed=0)).loss(model)
    for ids, types in zip(batch["input_ids"], batch["token_type_ids"], strict=True):
        first, last = (ids == 3).nonzero().flatten().tolist()
        assert types.tolist() == [0] * (first + 1) + [1] * (last - first)


def test_a_mask_token_outside_the_vocabulary(tmp_path):
    saved(tmp_path, "BartForConditionalGeneration", BART | {"vocab_size": 18})
    save_tokenizer(tmp_path)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path)
    tokenizer.add_special_tokens({"mask_token": "<mask>"})
    tokenizer.save_pretrained(tmp_path)
    assert "grad_norm" in inspect(tmp_path).metrics


def test_corrupted_text_can_be_restored_from_its_targets():
    ids = torch.arange(100, 356).view(2, 128)
    inputs, targets = losses.mask_tokens(ids, 0, torch.Generator().manual_seed(0))
    assert (inputs == 0).sum(1).tolist() == [19, 19]
    assert torch.equal(torch.where(inputs == 0, targets, inputs), ids)
    assert torch.equal(inputs == 0, targets != losses.IGNORED)
    inputs, targets = losses.corrupt_spans(ids, list(range(9)), torch.Generator().manual_seed(0))
    for row, kept, removed in zip(ids.tolist(), inputs.tolist(), targets.tolist(), strict=True):
        spans = {token: removed[at + 1 : at + 4] for at, token in enumerate(removed) if token < 9}
        assert len(spans) == 6
        assert [token for part in kept for token in spans.get(part, [part])] == row


def test_a_series_is_measured_on_one_batch(trained):
    folder, _ = trained
    run = inspect(folder)
    assert (run.steps.tolist(), run.info.kind) == ([4, 8, 12], "checkpoints")
    for step in (4, 12):
        model = transformers.LlamaForCausalLM.from_pretrained(folder / f"checkpoint-{step}")
        loss = next_token_loss(model).item()
        assert run.table("batch_loss").at(step)[MODEL] == pytest.approx(loss, rel=1e-5)
        assert_gradients(run, step, model, next_token_loss)
    scanned = inspect(folder, weights_only=True)
    assert "grad_norm" not in scanned.metrics
    for metric in scanned.metrics:
        for step in (4, 8, 12):
            assert run.table(metric).at(step) == pytest.approx(scanned.table(metric).at(step), 1e-6)


def test_tensors_that_are_renamed_and_stacked_on_loading(tmp_path):
    settings = TEXT | {"num_key_value_heads": 2, "num_local_experts": 3}
    model = saved(tmp_path, "MixtralForCausalLM", settings)
    assert load_file(tmp_path / "model.safetensors").keys() != model.state_dict().keys()
    assert_norms(inspect(tmp_path), model.named_parameters())


def test_any_readable_format_loads_into_the_model(tmp_path):
    model = llama().bfloat16()
    model.config.save_pretrained(tmp_path)
    weights = {f"module.{name}": tensor for name, tensor in model.state_dict().items()}
    torch.save({"state_dict": weights, "path": Path("x")}, tmp_path / "pytorch_model.bin")
    run = inspect(tmp_path)
    assert run.info.model == "LlamaForCausalLM"
    assert_norms(run, model.named_parameters())
    assert run.layout.sites["lm_head.weight"].dtype == "bfloat16"


@pytest.mark.parametrize(
    ("change", "dropped", "words"),
    [
        ({"num_hidden_layers": 4}, None, "lacks model.layers.3"),
        ({"num_hidden_layers": 2}, None, "has no model.layers.2"),
        ({"intermediate_size": 48}, None, "differ in the shape"),
        ({}, "lm_head.weight", "lacks lm_head.weight"),
        ({}, "model.norm.weight", "lacks model.norm.weight"),
    ],
)
def test_weights_that_do_not_match_are_refused(tmp_path, change, dropped, words):
    llama(**change).config.save_pretrained(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    config["architectures"] = ["LlamaForCausalLM"]
    (tmp_path / "config.json").write_text(json.dumps(config))
    weights = {name: t for name, t in llama().state_dict().items() if name != dropped}
    save_file(weights, tmp_path / "model.safetensors")
    with pytest.raises(NormProbeError, match=words):
        inspect(tmp_path)


def test_an_absent_weight_that_nothing_uses_gets_no_value(tmp_path):
    model = saved(tmp_path, "BertModel", TEXT)
    weights = {name: p.detach() for name, p in model.named_parameters() if "pooler" not in name}
    save_file(weights, tmp_path / "model.safetensors")
    run = inspect(tmp_path)
    norms = run.table("param_norm").at(0)
    assert "pooler.dense.weight" not in norms
    assert norms[MODEL] == pytest.approx(math.hypot(*map(norm, weights.values())), rel=1e-6)
    assert any("pooler.dense.weight" in note for note in run.info.notes)


def test_init_needs_only_a_config_and_repeats(tmp_path):
    llama().config.save_pretrained(tmp_path)
    state = torch.get_rng_state()
    first, again = inspect(tmp_path, init=True), inspect(tmp_path / "config.json", init=True)
    assert torch.equal(state, torch.get_rng_state())
    assert (first.info.weights, first.info.classes) == ("initial", 64)
    assert first.table("loss").at(0)[MODEL] == pytest.approx(math.log(64), abs=0.1)
    assert first.frame.equals(again.frame)
    assert not first.frame.equals(inspect(tmp_path, init=True, seed=1).frame)
    with pytest.raises(NormProbeError, match="--init measures fresh weights"):
        inspect(tmp_path)


def test_own_text_and_tokenizer(tmp_path):
    llama().save_pretrained(tmp_path / "model")
    save_tokenizer(tmp_path / "words")
    text, options = tmp_path / "mine.txt", {"tokenizer": str(tmp_path / "words")}
    text.write_text("the end of a line, in é.\r\n" * 10, encoding="utf-8-sig")
    assert (
        "4 × 24 tokens of mine.txt" in inspect(tmp_path / "model", text=text, **options).info.data
    )
    for contents, words in [
        (b"a b", "too short"),
        (b"\xff\xfea", "not UTF-8"),
        (b" \n", "no text"),
    ]:
        text.write_bytes(contents)
        with pytest.raises(NormProbeError, match=words):
            inspect(tmp_path / "model", text=text, **options)


def test_remote_code_runs_only_with_the_flag(tmp_path, monkeypatch):
    monkeypatch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "m"))
    monkeypatch.syspath_prepend(tmp_path / "m")
    folder, model = tmp_path / "own", llama()
    model.save_pretrained(folder)
    (folder / "code.py").write_text(
        f"import transformers\nopen({str(tmp_path / 'ran')!r}, 'w').close()\n"
        "class OwnConfig(transformers.LlamaConfig):\n    model_type = 'own'\n"
        "class OwnForCausalLM(transformers.LlamaForCausalLM):\n    config_class = OwnConfig\n"
    )
    config = json.loads((folder / "config.json").read_text())
    classes = {"AutoConfig": "code.OwnConfig", "AutoModelForCausalLM": "code.OwnForCausalLM"}
    (folder / "config.json").write_text(json.dumps(config | {"auto_map": classes}))
    assert inspect(folder).info.model == "LlamaForCausalLM"
    config |= {"auto_map": classes, "model_type": "own"}
    (folder / "config.json").write_text(json.dumps(config))
    for options in ({}, {"init": True}):
        with pytest.raises(NormProbeError, match="--trust-remote-code"):
            inspect(folder, **options)
    assert_norms(inspect(folder, weights_only=True), model.named_parameters())
    assert not (tmp_path / "ran").exists()
    run = inspect(folder, trust_remote_code=True)
    assert (run.info.model, run.info.data[:10]) == ("OwnForCausalLM", "Next-token")
    assert (tmp_path / "ran").exists()


def test_a_model_that_cannot_be_run_gives_its_weights_and_the_reason(tmp_path, monkeypatch):
    def reason(source):
        run = inspect(source)
        assert "param_norm" in run.metrics
        assert "grad_norm" not in run.metrics
        assert "grad_norm" in [entry.metric for entry in run.unmeasured]
        return run.info.notes[0]

    torch.save(gpt().state_dict(), tmp_path / "ckpt.pt")
    assert "--model file.py:build" in reason(tmp_path)
    (tmp_path / "config.json").write_text('{"model_type": "unheard-of"}')
    assert "no model of type 'unheard-of'" in reason(tmp_path)
    llama().save_pretrained(tmp_path / "large")
    (tmp_path / "memory.max").write_text("10000\n")
    monkeypatch.setattr(inspection, "_CONTAINER_LIMIT", tmp_path / "memory.max")
    assert "of memory" in reason(tmp_path / "large")
    (tmp_path / "memory.max").write_text("max\n")
    assert "grad_norm" in inspect(tmp_path / "large").metrics
    monkeypatch.setattr(inspection.os, "sysconf", lambda name: 100)
    assert "of memory" in reason(tmp_path / "large")


def test_an_adapter_on_its_base(tmp_path):
    peft = pytest.importorskip("peft")
    llama().save_pretrained(tmp_path / "base")
    base = transformers.LlamaForCausalLM.from_pretrained(tmp_path / "base")
    model = peft.get_peft_model(
        base, peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False)
    )
    model.save_pretrained(tmp_path / "adapter")
    run = inspect(tmp_path / "adapter")
    assert_gradients(run, 0, model.get_base_model(), next_token_loss)
    shutil.rmtree(tmp_path / "base")
    alone = inspect(tmp_path / "adapter")
    assert "base model cannot be read" in alone.info.notes[0]
    assert run.table("adapter_norm").at(0)[MODEL] == alone.table("adapter_norm").at(0)[MODEL] > 0


@pytest.mark.filterwarnings("error::UserWarning")
def test_a_series_of_adapters_moves_only_the_adapter(tmp_path):
    peft = pytest.importorskip("peft")
    llama().save_pretrained(tmp_path / "base")
    for step in (1, 2, 3):
        base = transformers.LlamaForCausalLM.from_pretrained(tmp_path / "base")
        config = peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False)
        peft.get_peft_model(base, config).save_pretrained(tmp_path / f"lora/step{step}")
    run, alone = inspect(tmp_path / "lora"), inspect(tmp_path / "lora", weights_only=True)
    moved = alone.table("distance").at(3)[MODEL]
    assert run.table("distance").at(3)[MODEL] == pytest.approx(moved, rel=1e-6)
    assert "not-updating" not in [finding.id for finding in diagnose(run)]


def test_an_adapter_that_brings_its_own_head(tmp_path):
    peft = pytest.importorskip("peft")
    saved(tmp_path / "base", "BertForPreTraining", TEXT)
    base = transformers.BertForSequenceClassification.from_pretrained(
        tmp_path / "base", num_labels=5
    )
    model = peft.get_peft_model(base, peft.LoraConfig(task_type="SEQ_CLS", init_lora_weights=False))
    model.save_pretrained(tmp_path / "adapter")
    run = inspect(tmp_path / "adapter")
    head = "classifier.modules_to_save.default.weight"
    assert run.table("param_norm").at(0)[head] == pytest.approx(norm(base.get_parameter(head)))
    assert run.table("grad_norm").at(0)[head] > 0


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"sources": []}, "Give a hub id"),
        ({"init": True, "weights_only": True}, "excludes --init"),
        ({"init": True, "sources": ["a", "b"]}, "one config"),
        ({"device": "abacus"}, "Cannot compute on abacus"),
        ({"model": "build"}, "file.py:function"),
        ({"model": "absent.py:build"}, "absent.py does not exist"),
        ({"text": Path("absent.txt")}, "Cannot read absent.txt"),
    ],
)
def test_impossible_requests(options, words):
    with pytest.raises(NormProbeError, match=words):
        inspect_model(Request(**{"sources": ["./never-opened"]} | options))
