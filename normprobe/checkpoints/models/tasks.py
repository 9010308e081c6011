"""Chooses the batch and the loss for a transformers model, from what it takes and gives."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers.models.auto import modeling_auto

from normprobe.checkpoints.models import inputs, losses
from normprobe.checkpoints.models.inputs import IMAGE_SIDE, LENGTH, ROWS, Corpus, Materials
from normprobe.checkpoints.models.subject import CannotRunError, Task

_TRANSCRIPT = 16
_SECONDS, _SAMPLE_RATE = 3, 16_000


def reads_text(model: Any) -> bool:
    return bool({"input_ids", "decoder_input_ids"} & _arguments(model)) or _is(model, "CTC")


def listed_classes(head: str | None, model_type: str) -> list[str]:
    """What `AutoModelFor<head>` builds for this type of model, or `AutoModel` for None."""
    table = f"MODEL_FOR_{head}_MAPPING_NAMES" if head else "MODEL_MAPPING_NAMES"
    listed = getattr(modeling_auto, table).get(model_type, ())
    return [listed] if isinstance(listed, str) else list(listed)


def choose_task(model: Any, materials: Materials) -> Task:
    return _Chooser(model, materials).task()


class _Chooser:
    def __init__(self, model: Any, materials: Materials) -> None:
        self.model, self.config = model, model.config
        self.materials, self.corpus = materials, materials.corpus
        self.generator = torch.Generator().manual_seed(materials.seed)
        self.batch: dict[str, Any] = {}
        self.words: list[str] = []
        self.synthetic = False

    def task(self) -> Task:
        model, arguments = self.model, _arguments(self.model)
        if "return_loss" in arguments and {"input_ids", "pixel_values"} <= arguments:
            self.batch = {"input_ids": self._tokens(ROWS, LENGTH), "return_loss": True}
            self._add_images(ROWS)
            return self._task("Image-text contrastive loss", lambda _, output: output.loss)
        if _is(model, "CTC"):
            self._add_speech(2)
            self.batch["labels"] = self._transcripts()
            return self._task("CTC loss", lambda _, output: output.loss)
        if model.base_model is model and model.get_output_embeddings() is None:
            return self._without_head()
        if not _predicts_tokens(model):
            self._add_input(ROWS, LENGTH)
            return self._with_other_head()
        if self.config.is_encoder_decoder:
            return self._sequence_to_sequence()
        ids = self._tokens(ROWS, LENGTH)
        if self._is_causal():
            self.batch["input_ids"] = ids
            return self._token_task("Next-token loss", losses.next_tokens(ids))
        self.batch["input_ids"], targets = losses.mask_tokens(ids, self._mask(), self.generator)
        self._split_in_two(targets)
        return self._token_task("Masked-token loss", targets)

    def _split_in_two(self, targets: Tensor) -> None:
        """BERT's kin were trained on pairs of segments. On one, ALBERT does worse than guessing."""
        _, after = self._special_ends()
        takes_pairs = (getattr(self.config, "type_vocab_size", None) or 0) > 1
        if takes_pairs and len(after) == 1 and "token_type_ids" in _arguments(self.model):
            ids = self.batch["input_ids"]
            middle = ids.shape[1] // 2
            ids[:, middle], targets[:, middle] = after[0], losses.IGNORED
            self.batch["token_type_ids"] = torch.zeros_like(ids)
            self.batch["token_type_ids"][:, middle + 1 :] = 1

    def _is_causal(self) -> bool:
        if _is(self.model, "MASKED_LM"):
            return False
        masked = listed_classes("MASKED_LM", self.config.model_type)
        return not masked or bool(getattr(self.config, "is_decoder", False))

    def _sequence_to_sequence(self) -> Task:
        if self.model.main_input_name != "input_ids":
            self._add_input(2, LENGTH)
            name, targets = "Sequence-to-sequence loss", self._tokens(2, _TRANSCRIPT)
        elif sentinels := self._sentinels():
            ids = self._tokens(ROWS, LENGTH)
            self.batch["input_ids"], targets = losses.corrupt_spans(ids, sentinels, self.generator)
            name = "Span-corruption loss"
        else:
            name, targets = "Denoising sequence-to-sequence loss", self._tokens(ROWS, LENGTH)
            self.batch["input_ids"], _ = losses.mask_tokens(targets, self._mask(), self.generator)
        self.batch["decoder_input_ids"] = self._shifted(targets)
        return self._token_task(name, targets)

    def _without_head(self) -> Task:
        causal = listed_classes("CAUSAL_LM", self.config.model_type)
        tied = getattr(self.config, "tie_word_embeddings", False)
        if causal and tied and self._is_causal() and not self.config.is_encoder_decoder:
            ids = self.batch["input_ids"] = self._tokens(ROWS, LENGTH)
            targets = losses.next_tokens(ids)

            def through_embedding(model: Any, output: Any) -> Tensor:
                logits = output.last_hidden_state @ model.get_input_embeddings().weight.T
                return losses.token_loss(logits, targets)

            return self._task("Next-token loss through the tied embedding", through_embedding)
        self._add_input(2 * ROWS, LENGTH // 2)
        if "decoder_input_ids" in _arguments(self.model):
            self.batch["decoder_input_ids"] = self._shifted(self._tokens(2 * ROWS, _TRANSCRIPT))
        return self._task(
            "Contrastive loss (the model has no head)",
            lambda _, output: losses.contrastive_loss(output.last_hidden_state),
        )

    def _with_other_head(self) -> Task:
        if _is(self.model, "PRETRAINING") and "labels" not in _arguments(self.model):
            return self._task("The model's own pretraining loss", lambda _, output: output["loss"])
        self.synthetic = True
        seed = self.materials.seed

        def loss(_: Any, output: Any) -> Tensor:
            heads = [value for name, value in output.items() if name.endswith("logits")]
            if not heads:
                return losses.random_target_loss(output[0], seed)
            terms = [losses.random_label_loss(head, seed + n) for n, head in enumerate(heads)]
            return torch.stack(terms).mean()

        return self._task("Loss against synthetic, random labels", loss)

    def _token_task(self, name: str, targets: Tensor) -> Task:
        def loss(_: Any, output: Any) -> Tensor:
            logits = output["logits" if "logits" in output else "prediction_logits"]
            return losses.token_loss(logits, targets)

        return self._task(name, loss)

    def _task(self, name: str, read: Callable[[Any, Any], Tensor]) -> Task:
        batch = self.batch | ({"use_cache": False} if "use_cache" in _arguments(self.model) else {})

        def loss(model: Any) -> Tensor:
            placed = {k: _placed(value, model) for k, value in batch.items()}
            return read(model, model(**placed))

        return Task(loss, f"{name} on {' and '.join(self.words)}", self.synthetic)

    def _add_input(self, count: int, length: int) -> None:
        name = self.model.main_input_name
        if name == "input_ids":
            self.batch[name] = self._tokens(count, length)
        elif name == "pixel_values":
            self._add_images(count)
        elif name in ("input_values", "input_features"):
            self._add_speech(count)
        else:
            raise CannotRunError(
                f"No batch is known for {type(self.model).__name__}, whose input is `{name}`. "
                "Give one with --model"
            )

    def _tokens(self, count: int, length: int) -> Tensor:
        """Rows of text between the special tokens that the tokenizer puts around any."""
        text = self.config.get_text_config(decoder=True)
        limits = (
            getattr(text, f"max_{n}", None) for n in ("position_embeddings", "target_positions")
        )
        # RoBERTa's positions start at 2.
        length = min([length, *(limit - 2 for limit in limits if limit and limit > 2)])
        before, after = self._special_ends()
        ids = self.corpus.rows(count, length - len(before) - len(after), text.vocab_size)
        ends = (torch.tensor(end, dtype=torch.long).expand(count, -1) for end in (before, after))
        ids = torch.cat([next(ends), ids, next(ends)], dim=1)
        self.words.append(self.corpus.describe(ids))
        self.synthetic |= self.corpus.tokenizer is None
        return ids

    def _special_ends(self) -> tuple[list[int], list[int]]:
        if (tokenizer := self.corpus.tokenizer) is None:
            return [], []
        bare, framed = (tokenizer("a", add_special_tokens=on)["input_ids"] for on in (False, True))
        at = framed.index(bare[0]) if bare and bare[0] in framed else 0
        return framed[:at], framed[at + len(bare) :]

    def _transcripts(self) -> Tensor:
        """CTC vocabularies hold letters of one case, and no blank may appear in a label."""
        if (tokenizer := self.corpus.tokenizer) is not None:
            letters = tokenizer.get_vocab()
            text = self.corpus.text if "e" in letters else self.corpus.text.upper()
            self.corpus = Corpus(text, self.corpus.source, tokenizer)
        ids = self._tokens(2, _TRANSCRIPT)
        blank = self.config.pad_token_id or 0
        return ids.masked_fill(ids == blank, (blank + 1) % self.config.vocab_size)

    def _mask(self) -> int:
        ids = (getattr(self.corpus.tokenizer, f"{n}_token_id", None) for n in ("mask", "unk"))
        last: int = self.config.get_text_config(decoder=True).vocab_size - 1
        # Some fine-tuned models have dropped the mask token that their tokenizer still has.
        return next((token for token in ids if isinstance(token, int) and token <= last), last)

    def _sentinels(self) -> list[int]:
        vocabulary = self.corpus.tokenizer.get_vocab() if self.corpus.tokenizer else {}
        names = (f"{space}<extra_id_{n}>" for n in range(LENGTH) for space in ("", "▁"))
        return [vocabulary[name] for name in names if name in vocabulary]

    def _shifted(self, targets: Tensor) -> Tensor:
        configs = (self.config, self.config.get_text_config(decoder=True))
        names = ("decoder_start_token_id", "bos_token_id", "pad_token_id")
        ids = (getattr(config, name, None) for name in names for config in configs)
        start = next((token for token in ids if isinstance(token, int)), 0)
        # Whisper's tokenizer already leads with it.
        if self.model.main_input_name != "input_ids" and (targets[:, 0] == start).all():
            targets[:] = losses.next_tokens(targets)
        return torch.nn.functional.pad(targets[:, :-1], (1, 0), value=start)

    def _add_images(self, count: int) -> None:
        parts = (getattr(self.config, name, None) for name in ("vision_config", "encoder"))
        config = next((part for part in parts if part is not None), self.config)
        preprocessor = self.materials.preprocessor
        crop = preprocessor.get("crop_size") if preprocessor.get("do_center_crop") else None
        size = crop or getattr(config, "image_size", None) or IMAGE_SIDE
        if isinstance(size, dict):
            size = size["height"], size["width"]
        height, width = (size, size) if isinstance(size, int) else size
        channels = getattr(config, "num_channels", 3)
        self.batch["pixel_values"] = inputs.images(count, channels, (height, width), self.generator)
        self.words.append(f"{count} synthetic {height} × {width} images")
        self.synthetic = True

    def _add_speech(self, count: int) -> None:
        name, settings = self.model.main_input_name, self.materials.preprocessor
        rate = settings.get("sampling_rate", _SAMPLE_RATE)
        sound = inputs.speech(count, _SECONDS * rate, rate, self.generator)
        if "feature_extractor_type" in settings:
            extractor = getattr(transformers, settings["feature_extractor_type"])
            if not issubclass(extractor, transformers.SequenceFeatureExtractor):
                raise CannotRunError(f"{extractor.__name__} is no feature extractor for speech")
            features = extractor.from_dict(settings)(
                list(sound.numpy()), sampling_rate=rate, return_tensors="pt"
            )
            self.batch[name] = features[name]
        elif name == "input_values":
            self.batch[name] = sound / sound.std()
        elif hasattr(self.config, "num_mel_bins") and hasattr(self.config, "max_source_positions"):
            size = self.config.num_mel_bins, 2 * self.config.max_source_positions
            self.batch[name] = inputs.images(count, 1, size, self.generator)[:, 0]
        else:
            raise CannotRunError("There is no preprocessor_config.json to make speech features by")
        self.words.append(f"{count} clips of synthetic speech")
        self.synthetic = True


def _arguments(model: Any) -> set[str]:
    return set(inspect.signature(model.forward).parameters)


def _is(model: Any, head: str) -> bool:
    name = type(model).__name__
    by_name = name.upper().endswith("FOR" + head.replace("_", ""))
    return by_name or name in listed_classes(head, model.config.model_type)


def _predicts_tokens(model: Any) -> bool:
    heads = ("CAUSAL_LM", "MASKED_LM")
    return model.get_output_embeddings() is not None or any(_is(model, head) for head in heads)


def _placed(value: Any, model: Any) -> Any:
    if not isinstance(value, Tensor):
        return value
    return value.to(model.device, model.dtype if value.is_floating_point() else value.dtype)
