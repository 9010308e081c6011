import pytest
import torch
from checkpoints.specimens import llama


@pytest.fixture(scope="session")
def trained(tmp_path_factory):
    """A real Trainer's output folder, with the final model at its top, and that model."""
    import transformers

    folder, model = tmp_path_factory.mktemp("trainer"), llama()
    rows = [{"input_ids": ids, "labels": ids} for ids in torch.randint(64, (16, 8))]
    arguments = transformers.TrainingArguments(
        folder,
        max_steps=12,
        save_steps=4,
        logging_steps=3,
        learning_rate=1e-2,
        per_device_train_batch_size=2,
        use_cpu=True,
        disable_tqdm=True,
        report_to=[],
    )
    trainer = transformers.Trainer(model, arguments, train_dataset=rows)
    trainer.train()
    trainer.save_model()
    return folder, model
