"""Runs written straight into a Recorder, so that each test knows every number in its run."""

import math
from dataclasses import replace

import numpy as np

from normprobe.diagnosis import diagnose
from normprobe.record import MODEL, Info, Layout, Recorder, Site, Stack

WIDTH = 64
BLOCK_TENSORS = {
    "ln.weight": ("norm", (WIDTH,), 1.0),
    "attn.q.weight": ("attention", (WIDTH, WIDTH), 0.02),
    "attn.k.weight": ("attention", (WIDTH, WIDTH), 0.02),
    "attn.k.bias": ("attention", (WIDTH,), 0.0),
    "mlp.weight": ("ffn", (WIDTH, WIDTH), 0.02),
}


class Sketch:
    """A healthy model under the default schedule. `run(alter)` lets a test edit each step."""

    def __init__(self, depth=6, placement="pre", **info):
        self.info = Info(classes=100, **info)
        self.stack = Stack("h", [f"h.{index}" for index in range(depth)], placement)
        self.sites, self.rms, self.explained = {}, {}, []
        self.add("embed.weight", "embedding", (100, WIDTH), 0.02)
        for block in self.stack.blocks:
            for path, tensor in BLOCK_TENSORS.items():
                self.add(f"{block}.{path}", *tensor)
        self.add("head.weight", "head", (100, WIDTH), 0.02)
        self.sites["head"] = Site("head", "module", "head")
        for index, block in enumerate(self.stack.blocks):
            self.sites[f"{block}.attn"] = Site(f"{block}.attn", "module", "attention", "h", index)

    def add(self, name, role, shape, rms):
        place = ("h", int(name.split(".")[1])) if name.startswith("h.") else (None, None)
        self.sites[name] = Site(name, "parameter", role, *place, shape, "float32", (), True)
        self.rms[name] = rms

    def change(self, prefix, **fields):
        for name in self.rms:
            if name.startswith(prefix):
                self.sites[name] = replace(self.sites[name], **fields)

    def run(self, steps=1, alter=None, seed=0):
        recorder = Recorder(Layout([self.stack], dict(self.sites)), self.info)
        noise = np.random.default_rng(seed)
        for step in range(steps) if isinstance(steps, int) else steps:
            values = self._healthy(step, noise)
            if alter is not None:
                alter(step, values)
            recorder.add_step(step, values)
        for entry in self.explained:
            recorder.explain(*entry)
        return recorder.run()

    def _healthy(self, step, noise):
        def noisy(names, level):
            return {name: level * math.exp(0.1 * noise.normal()) for name in names}

        blocks = self.stack.blocks
        values = {
            "loss": {MODEL: 2 + 2.6 / (1 + step / 20)},
            "lr": {MODEL: 1e-3},
            "grad_norm": noisy(self.rms, 0.1),
            "act_rms": noisy(blocks, 1.0),
            "act_max": noisy(blocks, 5.0),
        }
        if step < 20 or step % 10 == 0:
            values["param_norm"] = {
                name: rms * math.sqrt(self.sites[name].numel * (1 + step / 500))
                for name, rms in self.rms.items()
            }
            values["update_norm"] = noisy(self.rms, 0.01)
            values["act_rms"]["head"] = 0.5
        if step % 200 == 0:
            attention = [f"{block}.attn" for block in blocks]
            values["act_median"] = noisy(blocks, 0.7)
            values["attn_logit_max"] = noisy(attention, 5.0)
            values["attn_entropy"] = noisy(attention, 2.0)
            values["row_norm_median"] = {"embed.weight": 0.16}
            values["row_norm_min"] = {"embed.weight": 0.1}
            values["used_row_norm_min"] = {"embed.weight": 0.1}
        return values


def scale(values, metric, prefix, factor):
    """Multiply the metric at every site whose name starts with `prefix`."""
    for name in values.get(metric, {}):
        if name.startswith(prefix):
            values[metric][name] *= factor


def drop(values, metric, prefix):
    values[metric] = {n: v for n, v in values.get(metric, {}).items() if not n.startswith(prefix)}


def blocks_up_to(last):
    """Prefixes of all that a gradient reaches after it has passed block `last`."""
    return ("embed", *(f"h.{index}." for index in range(last + 1)))


def only(run):
    (finding,) = diagnose(run)
    return finding


def summary(finding):
    return finding.id, finding.severity, finding.block, finding.step


def alarms(run):
    return [finding for finding in diagnose(run) if finding.severity != "note"]
