"""Run on two gloo ranks by test_ranks.py. Each scenario stores a run under its own name."""

import sys
from contextlib import nullcontext
from pathlib import Path

import torch
import torch.distributed as dist
from models import Gpt, checkpointed, hugging_face, tokens
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

import normprobe
from normprobe.probe import ranks

STEPS, RATE, CLIP = 3, 0.1, 0.05


def ddp(model):
    return DistributedDataParallel(model)


def fsdp2(model):
    mesh = init_device_mesh("cpu", (2,))
    for block in model.h:
        fully_shard(block, mesh=mesh)
    return fully_shard(model, mesh=mesh)


def tensor_parallel(model):
    mesh = init_device_mesh("cpu", (2,))
    for block in model.h:
        parallelize_module(block.mlp, mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})
    return model


def compiled_blocks(model):
    for block in model.h:
        block.compile(backend="aot_eager")
    return fsdp2(model)


def fsdp1(model, **options):
    return FullyShardedDataParallel(model, device_id=torch.device("cpu"), **options)


def train(model, out, *, whole_batch=False, probed=True, clip=True):
    optimizer = torch.optim.SGD(model.parameters(), RATE, foreach=False)
    probe = normprobe.Probe(model, optimizer, out=out) if probed else nullcontext()
    with probe:
        for step in range(STEPS):
            ids = tokens(step, batch=8)
            parts = (ids if whole_batch else ids.chunk(2)[dist.get_rank()]).chunk(2)
            for index, part in enumerate(parts):
                delay = index == 0 and isinstance(model, DistributedDataParallel)
                with model.no_sync() if delay else nullcontext():
                    (model(part, part)[1] / 2).backward()
            if clip:
                torch.nn.utils.clip_grad_norm_(model.parameters(), CLIP)
            optimizer.step()
            optimizer.zero_grad()
            with torch.no_grad():
                model(ids)
    return probe


def opposite_gradients(out):
    model = ddp(nn.Linear(8, 1, bias=False))
    optimizer = torch.optim.SGD(model.parameters(), RATE)
    with normprobe.Probe(model, optimizer, out=out):
        model(torch.ones(8) * (1 - 2 * dist.get_rank())).sum().backward()
        optimizer.step()


def trainer(out):
    from transformers import Trainer, TrainingArguments

    from normprobe.integrations.huggingface import ProbeCallback

    arguments = TrainingArguments(
        str(out / "trainer"), max_steps=2, per_device_train_batch_size=2, logging_steps=1,
        gradient_accumulation_steps=2, max_grad_norm=0.01, use_cpu=True, ddp_backend="gloo",
        report_to=[], disable_tqdm=True,
    )  # fmt: skip
    data = [{"input_ids": ids, "labels": ids} for ids in tokens(batch=16)]
    fit = Trainer(
        hugging_face("llama"), arguments, train_dataset=data, callbacks=[ProbeCallback(out)]
    )
    fit.train()
    fit.save_state()


def main(folder):
    dist.init_process_group("gloo")
    first = dist.get_rank() == 0
    probe = train(ddp(Gpt()), folder / "ddp")
    assert len(probe.run.steps) == STEPS  # on either rank
    train(ddp(Gpt(run_block=checkpointed(True))), folder / "ddp-reentrant")
    train(fsdp2(Gpt()), folder / "fsdp2")
    train(fsdp2(Gpt(run_block=checkpointed(False))), folder / "fsdp2-checkpointed")
    train(compiled_blocks(Gpt()), folder / "fsdp2-compiled")
    train(tensor_parallel(Gpt()), folder / "tensor-parallel", whole_batch=True, clip=False)
    opposite_gradients(folder / "opposite")
    train(Gpt(), folder / "unsynchronized")
    train(Gpt(depth=2 + dist.get_rank()), folder / "stages")
    train(fsdp1(Gpt()), folder / "fsdp1", clip=False)
    train(fsdp1(Gpt(), use_orig_params=True), folder / "fsdp1-original", clip=False)
    trainer(folder / "trainer")

    counts = []  # of collectives
    for probed in (False, True):
        model = fsdp2(Gpt())
        before = dist.group.WORLD._get_sequence_number_for_group()
        train(model, None, probed=probed)
        counts.append(dist.group.WORLD._get_sequence_number_for_group() - before)
    assert counts[0] == counts[1] > 0, counts

    ranks.PATIENCE_SECONDS = 0.5
    train(ddp(Gpt()), folder / "ddp-alone", probed=first)
    train(fsdp2(Gpt()), folder / "fsdp2-alone", probed=first)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
