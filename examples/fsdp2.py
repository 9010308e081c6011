"""A sharded model. Every rank attaches the probe, and rank 0 writes one run of the whole.

torchrun --standalone --nproc-per-node 2 examples/fsdp2.py
"""

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from training_loop import ByteModel, batches

import normprobe

dist.init_process_group("gloo")
mesh = init_device_mesh("cpu", (dist.get_world_size(),))
torch.manual_seed(0)
model = ByteModel()
for layer in model.layers:
    fully_shard(layer, mesh=mesh)
fully_shard(model, mesh=mesh)
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)

torch.manual_seed(1 + dist.get_rank())  # Each rank draws its own data.
with normprobe.Probe(model, optimizer, out="runs/fsdp2") as probe:
    for ids, targets in batches(10):
        model(ids, targets).backward()
        optimizer.step()
        optimizer.zero_grad()

if dist.get_rank() == 0:
    print(normprobe.write_report(probe.run, "runs/fsdp2"))
dist.destroy_process_group()
