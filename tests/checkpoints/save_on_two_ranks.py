"""Run once for each of two ranks: saves tensors split by rows, by columns, and not at all."""

import sys
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.tensor import Replicate, Shard, distribute_tensor, init_device_mesh

folder, rank = Path(sys.argv[1]), int(sys.argv[2])
dist.init_process_group("gloo", f"file://{folder}/meeting", world_size=2, rank=rank)
mesh = init_device_mesh("cpu", (2,))
torch.manual_seed(0)
plan = {
    "rows.weight": ((37, 11), Shard(0)),
    "columns.weight": ((30, 13), Shard(1)),
    "one_row.weight": ((1, 5), Shard(0)),
    "norm.weight": ((7,), Replicate()),
    "temperature": ((), Replicate()),
}
whole = {name: torch.randn(shape).bfloat16() for name, (shape, _) in plan.items()}
split = {name: distribute_tensor(whole[name], mesh, [plan[name][1]]) for name in plan}
dcp.save({"app": {"model": split}}, checkpoint_id=folder / "sharded")
if rank == 0:
    torch.save(whole, folder / "whole.pt")
dist.destroy_process_group()
