"""Each framework, with the real library."""

import lightning
import pytest
import torch
import wandb
from accelerate import Accelerator
from accelerate.state import AcceleratorState
from models import Gpt, hugging_face, tokens, train, value
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from transformers import Trainer, TrainingArguments
from twin import assert_matches, expected_values

from normprobe import Probe, load_run
from normprobe.integrations import huggingface
from normprobe.integrations.lightning import ProbeCallback
from normprobe.integrations.tensorboard import TensorBoardSink
from normprobe.integrations.wandb import WandbSink

IDS = tokens(batch=4)


@pytest.fixture(autouse=True)
def fresh_accelerate():
    yield
    AcceleratorState._reset_state(reset_partial_state=True)


def assert_first_step(run, **options):
    assert_matches(run, 0, expected_values(Gpt(), lambda m: m(IDS, IDS)[1], run.layout), **options)


def trainer(folder, steps, **options):
    arguments = TrainingArguments(
        str(folder), max_steps=steps, per_device_train_batch_size=2, gradient_accumulation_steps=2,
        max_grad_norm=0.01, logging_steps=1, save_steps=2, eval_strategy="steps", eval_steps=1,
        use_cpu=True, report_to=[], disable_tqdm=True, **options,
    )  # fmt: skip
    data = [{"input_ids": ids, "labels": ids} for ids in tokens(batch=10)]
    callback = huggingface.ProbeCallback(out=folder / "run")
    model = hugging_face("llama")
    return Trainer(
        model, arguments, train_dataset=data, eval_dataset=data[:2], callbacks=[callback]
    )


@pytest.mark.parametrize("options", [{}, {"bf16": True, "gradient_checkpointing": True}])
def test_b4_the_trainers_own_log_agrees(tmp_path, options):
    fit = trainer(tmp_path, 4, **options)
    fit.train()
    run = load_run(tmp_path / "run")
    logs = [entry for entry in fit.state.log_history if "grad_norm" in entry]
    assert len(logs) == len(run.steps) == 4
    for step, entry in enumerate(logs):
        found = [
            value(run, metric, step=step) for metric in ("loss", "grad_norm", "lr", "clip_factor")
        ]
        logged = [
            entry["loss"],
            entry["grad_norm"],
            entry["learning_rate"],
            0.01 / entry["grad_norm"],
        ]
        assert found == pytest.approx(logged, rel=1e-4)
    assert not any(module._forward_pre_hooks for module in fit.model.modules())


def test_the_trainer_resumes_the_run(tmp_path):
    trainer(tmp_path, 3).train()
    trainer(tmp_path, 4).train(resume_from_checkpoint=str(tmp_path / "checkpoint-2"))
    run = load_run(tmp_path / "run")
    assert run.steps.tolist() == [0, 1, 2, 3]
    assert set(run.abandoned.step) == {2}


class Task(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = Gpt()

    def forward(self, ids, targets):
        return self.net(ids, targets)

    def training_step(self, ids):
        return self.net(ids, ids)[1]

    def validation_step(self, ids):
        self.net(ids)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


@pytest.mark.parametrize("scaled", [False, True])
def test_lightning(tmp_path, scaled):
    scaler = torch.amp.GradScaler("cpu", init_scale=64.0)
    plugins = (
        [lightning.pytorch.plugins.MixedPrecision("16-mixed", "cpu", scaler)] if scaled else None
    )
    callback, loader = ProbeCallback(out=tmp_path), torch.utils.data.DataLoader(IDS, batch_size=2)
    lightning.Trainer(
        accelerator="cpu", max_epochs=3, accumulate_grad_batches=2, gradient_clip_val=0.01,
        callbacks=[callback], plugins=plugins, logger=False, enable_checkpointing=False,
        enable_progress_bar=False, enable_model_summary=False,
    ).fit(Task(), loader, loader)  # fmt: skip
    run, tolerance = callback.run, 0.02 if scaled else 2e-4
    assert run.table("loss").steps.tolist() == [0, 1, 2]
    expected = expected_values(Task(), lambda m: m(IDS, IDS)[1], run.layout)
    assert_matches(run, 0, expected, tolerance)
    clip = 0.01 / expected["grad_norm", "(model)"]
    assert value(run, "clip_factor") == pytest.approx(clip, rel=tolerance)


def test_accelerate():
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2, mixed_precision="bf16")
    model = Gpt()
    model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters()))
    with Probe(model, optimizer) as probe:
        for part in IDS.split(2) * 2:
            with accelerator.accumulate(model):
                accelerator.backward(model(part, part)[1])
                if accelerator.sync_gradients:
                    accelerator.clip_grad_norm_(model.parameters(), 0.01)
                optimizer.step()
                optimizer.zero_grad()
    assert probe.run.steps.tolist() == [0, 1]
    assert_first_step(probe.run, rel=0.05)


def train_into(*sinks):
    model = Gpt()
    optimizer = torch.optim.AdamW(model.parameters())
    with Probe(model, optimizer, sinks=sinks) as probe:
        train(model, optimizer, 3)
    return probe.run.table("grad_norm").series("h.1")[1].tolist()


def test_tensorboard_event_files_hold_the_blocks_scalars(tmp_path):
    expected = train_into(TensorBoardSink(tmp_path))
    events = EventAccumulator(str(tmp_path)).Reload().Scalars("grad_norm/h.1")
    assert [event.step for event in events] == [0, 1, 2]
    assert [event.value for event in events] == pytest.approx(expected)


def test_weights_and_biases_offline(tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    with wandb.init(mode="offline", dir=tmp_path, settings={"console": "off"}) as logged:
        expected = train_into(WandbSink(logged))
        assert logged.summary["normprobe/step"] == 2
        assert logged.summary["normprobe/grad_norm/h.1"] == pytest.approx(expected[-1])

        steps, sink, seen = logged.step, WandbSink(), []
        train_into(sink, lambda scalars: seen.append(sink.run.summary["normprobe/grad_norm/h.1"]))
        assert seen == pytest.approx(expected)
        assert wandb.run is logged and logged.step == steps
        assert len(list(tmp_path.glob(f"wandb/offline-run-*{logged.id}-normprobe"))) == 1
    wandb.teardown()
