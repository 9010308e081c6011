"""Each contender is a context manager that takes a `Training` and yields its monitored step."""

from contextlib import contextmanager
from functools import partial

import torch

import normprobe

# The sites that normprobe's full tier reads: blocks, branches, embeddings and the head.
SITES = r"(h\.\d+(\.attn|\.mlp)?|wte|wpe|lm_head)$"


@contextmanager
def bare(training, folder):
    yield training.step


@contextmanager
def probe(training, folder, **schedule):
    # A start past the opening steps, which are all recorded in full, shows the lasting cost.
    with normprobe.Probe(training.model, training.optimizer, out=folder, start_step=20, **schedule):
        yield training.step


@contextmanager
def module_monitor(training, folder, *, lean):
    """It copies every module's output, wanted or not, unless the rest are excluded: `lean`."""
    from torch_module_monitor import ModuleMonitor

    others = {"excluded_modules_regex": f"(?!{SITES})"} if lean else {}
    monitor = ModuleMonitor(lambda step: True, **others)
    monitor.set_module(training.model)
    monitor.add_activation_metric("rms", lambda x: x.square().mean().sqrt(), SITES)
    monitor.add_activation_metric("max", lambda x: x.abs().max(), SITES)
    monitor.add_parameter_metric("norm", torch.linalg.vector_norm)
    monitor.add_gradient_metric("norm", torch.linalg.vector_norm)

    def step():
        monitor.begin_step(training.steps)
        training.backward()
        monitor.monitor_parameters()
        monitor.monitor_gradients()
        training.update()
        monitor.end_step()

    yield step


@contextmanager
def torchlens(training, folder):
    import torchlens

    options = torchlens.options.CaptureOptions(save_grads=True)

    def step():
        trace = torchlens.trace(training.model, training.batch(), capture=options)
        trace.log_backward(trace[trace.output_layers[0]].out)
        training.update()
        trace.cleanup()

    yield step


@contextmanager
def gradients_only(training, folder, read):
    history = []

    def step():
        training.backward()
        history.append(read(training.model))
        training.update()

    yield step


def lightning_norms(model):
    from lightning.pytorch.utilities import grad_norm

    return {name: float(norm) for name, norm in grad_norm(model, 2).items()}


def foreach_norms(model):
    return torch.stack(torch._foreach_norm([parameter.grad for parameter in model.parameters()]))


@contextmanager
def wandb_watch(training, folder):
    import wandb

    folder.mkdir()
    settings = wandb.Settings(silent=True, x_disable_stats=True, console="off")
    with wandb.init(mode="offline", dir=folder, settings=settings) as run:
        run.watch(training.model, log="gradients", log_freq=1)

        def step():
            training.step()
            run.log({})

        yield step


CONTENDERS = {
    "bare": bare,
    "normprobe, default": probe,
    "normprobe, every=1": partial(probe, every=1),
    "torch-module-monitor": partial(module_monitor, lean=False),
    "torch-module-monitor, other modules excluded": partial(module_monitor, lean=True),
    "Lightning grad_norm": partial(gradients_only, read=lightning_norms),
    "_foreach_norm loop": partial(gradients_only, read=foreach_norms),
    "wandb.watch": wandb_watch,
    "TorchLens": torchlens,
}
