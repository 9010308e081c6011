"""The oracle: an unprobed float64 copy of the model, run on the step's whole batch at once."""

import copy
import math
from collections import defaultdict

import pytest
import torch


def norm(tensor):
    return float((tensor.to_dense() if tensor.is_sparse else tensor).double().square().sum().sqrt())


def expected_values(model, loss_fn, layout, mask_of=lambda site, x: None):
    """{(metric, site): value} for the parameters, and for each site that names a module."""
    twin = copy.deepcopy(model).double()
    twin.zero_grad()
    outputs = defaultdict(list)

    def keep(name, output):
        hidden = output[0] if isinstance(output, tuple) else output
        if hidden.requires_grad:
            hidden.retain_grad()
        outputs[name].append(hidden)

    modules = dict(twin.named_modules())
    sites = [s for s in layout.sites.values() if s.kind in ("block", "module") and s.role != "norm"]
    for name in {site.name.partition("#")[0] for site in sites} & modules.keys():
        modules[name].register_forward_hook(lambda _, __, out, name=name: keep(name, out))
    loss = loss_fn(twin)
    loss.backward()

    values = {("loss", "(model)"): loss.item()}
    for site in sites:
        name, _, call = site.name.partition("#")
        if not outputs[name]:
            continue
        calls = [outputs[name][int(call)]] if call else outputs[name]
        real = [mask_of(site, x) for x in calls]
        kept = torch.cat([_real(x.detach(), m) for x, m in zip(calls, real, strict=True)])
        values["act_rms", site.name] = norm(kept) / math.sqrt(kept.numel())
        values["act_max", site.name] = float(kept.abs().max())
        if calls[0].requires_grad and calls[0].grad is not None:
            gradients = [_real(x.grad, m) for x, m in zip(calls, real, strict=True)]
            values["act_grad_norm", site.name] = norm(torch.cat(gradients))
    parameters = dict(twin.named_parameters())
    values |= pooled("param_norm", {n: p.detach() for n, p in parameters.items()}, layout)
    gradients = {name: p.grad for name, p in parameters.items() if p.grad is not None}
    return values | pooled("grad_norm", gradients, layout)


def pooled(metric, tensors, layout):
    norms = {name: norm(tensor) for name, tensor in tensors.items()}
    values = {(metric, name): value for name, value in norms.items()}
    values[metric, "(model)"] = math.hypot(*norms.values())
    for block in (block for stack in layout.stacks for block in stack.blocks):
        if inside := [value for name, value in norms.items() if name.startswith(block + ".")]:
            values[metric, block] = math.hypot(*inside)
    return values


def assert_matches(run, step, expected, rel=2e-4, metrics=None):
    """Every expected value is recorded and right, and the same metrics hold nothing else."""
    for metric in metrics or {metric for metric, _ in expected}:
        wanted = {site: value for (name, site), value in expected.items() if name == metric}
        # A key bias has a gradient of exactly zero, which float32 gives as noise.
        noise = rel * 1e-2 * max(map(abs, wanted.values()))
        found = run.table(metric).at(step)
        assert found == pytest.approx(wanted, rel=rel, abs=noise), f"{metric} at step {step}"


def _real(x, mask):
    return (x if mask is None else x[mask]).flatten()
