"""Made-up runs whose every number is known, of any depth and length."""

import numpy as np

from normprobe.record import MODEL, Info, Layout, Recorder, Site, Stack

PARTS = {
    "ln1": ("norm", (64,)),
    "attn.qkv": ("attention", (192, 64)),
    "attn.out": ("attention", (64, 64)),
    "ln2": ("norm", (64,)),
    "mlp.up": ("ffn", (256, 64)),
    "mlp.down": ("ffn", (64, 256)),
}
MODULES = {"ln1": "norm", "attn": "attention", "ln2": "norm", "mlp": "ffn"}
GROUPS = {"branch": ("attention", "ffn"), "norm": ("norm",), "attention": ("attention",)}
HOSTILE = "</script><script>alert(1)</script><img src=x><i>\"'$x^2$[bold]=1+1&amp;{{7}}<!--"
PYTHIA_STEPS = [0, *(2**power for power in range(10)), *range(1000, 143_001, 1000)]


def layout_of(depths, placement="pre"):
    """`depths` maps each stack's name to its number of blocks."""
    sites = [Site("embed.weight", "parameter", "embedding", shape=(500, 64))]
    for stack, depth in depths.items():
        for block in range(depth):
            stem = f"{stack}.{block}"
            sites += [Site(f"{stem}.{n}", "module", r, stack, block) for n, r in MODULES.items()]
            for name, (role, shape) in PARTS.items():
                for leaf, size in (("weight", shape), ("bias", shape[:1])):
                    sites.append(
                        Site(f"{stem}.{name}.{leaf}", "parameter", role, stack, block, size)
                    )
    sites += [Site(f"{n}.weight", "parameter", r, shape=s) for n, r, s in
              (("ln_f", "norm", (64,)), ("head", "head", (500, 64)))]  # fmt: skip
    stacks = [Stack(s, [f"{s}.{b}" for b in range(d)], placement) for s, d in depths.items()]
    return Layout(stacks, {site.name: site for site in sites})


class _Numbers:
    """Gradients change by `slope` from block to block, and weights grow as 1 + √step / 100."""

    def __init__(self, layout, slope, seed):
        self.random = np.random.default_rng(seed)
        parameters = layout.of_kind("parameter")
        self.parameters = [site.name for site in parameters]
        self.blocks = [site.name for site in layout.of_kind("block")]
        self.depth = np.array([site.block for site in layout.of_kind("block")], dtype=float)
        self.modules = {
            role: [site.name for site in layout.of_kind("module") if site.role in roles]
            for role, roles in GROUPS.items()
        }
        roots = np.sqrt([site.numel for site in parameters])
        self.weights = roots * [1.0 if site.role == "norm" else 0.02 for site in parameters]
        self.gradients = roots * 1e-3 * slope ** np.array([s.block or 0 for s in parameters], float)
        self.slope = slope

    def noisy(self, sites, values):
        noise = self.random.lognormal(0, 0.05, len(sites))
        return dict(zip(sites, (values * noise).tolist(), strict=True))

    def norms(self, step):
        norms = self.weights * (1 + np.sqrt(step) / 100)
        return dict(zip(self.parameters, norms.tolist(), strict=True))

    def step(self, step):
        stream, fade = np.sqrt(1 + self.depth), (1 + step / 50) ** -0.3
        values = {
            "loss": self.noisy([MODEL], 2 + 4 * fade),
            "lr": {MODEL: 1e-3 * min((step + 1) / 50, 1)},
            "grad_norm": self.noisy(self.parameters, self.gradients * fade),
            "act_rms": self.noisy(self.blocks, stream),
            "act_max": self.noisy(self.blocks, 5 * stream),
        }
        if step < 20 or step % 10 == 0:
            branches = self.modules["branch"]
            values["param_norm"] = self.norms(step)
            values["update_norm"] = self.noisy(self.parameters, self.weights * 1e-3)
            values["act_rms"] |= self.noisy(branches, 0.5)
            values["act_max"] |= self.noisy(branches, 2.0)
            values["act_grad_norm"] = self.noisy(self.blocks, fade * self.slope**self.depth)
            values["act_grad_norm"] |= self.noisy(branches, fade)
        if step % 200 == 0:
            values["grad_l1"] = self.noisy(self.parameters, self.gradients * 50)
            for metric, value in DETAIL_OF_BLOCKS.items():
                values[metric] = self.noisy(self.blocks, value)
            for metric in ("norm_in_rms", "norm_in_grad_norm", "norm_out_grad_norm"):
                values[metric] = self.noisy(self.modules["norm"], 1.0)
            for metric in ("attn_logit_max", "attn_entropy"):
                values[metric] = self.noisy(self.modules["attention"], 3.0)
        return values


DETAIL_OF_BLOCKS = {
    "act_median": 0.7,
    "act_kurtosis": 3,
    "block_cosine": 0.8,
    "token_similarity": 0.2,
}


def training(
    steps=60, depths=None, *, slope=1.0, spike=None, nan_from=None, folder=None, seed=0, **info
):
    """A run on the default schedule. `spike` is (step, site name of a block)."""
    layout = layout_of({"layers": 4} if depths is None else depths, "post" if slope > 1 else "pre")
    info = {"name": "planted", "model": "Toy", "weights": "initial", **info}
    recorder, numbers = Recorder(layout, Info(**info), folder), _Numbers(layout, slope, seed)
    for step in range(steps):
        values = numbers.step(step)
        if spike and step == spike[0]:
            for site in values["grad_norm"]:
                values["grad_norm"][site] *= 1e4 if site.startswith(f"{spike[1]}.") else 1
        if nan_from is not None and step >= nan_from:
            finite = set(numbers.blocks[: len(numbers.blocks) // 2]) if step == nan_from else ()
            for metric in set(values) - {"lr", "param_norm" * (step == nan_from)}:
                kept = finite if metric in ("act_rms", "act_max") else ()
                values[metric] = {s: v if s in kept else np.nan for s, v in values[metric].items()}
        recorder.add_step(step, values)
        if step % 200 == 199:
            recorder.flush()
    recorder.close()
    return recorder.run()


def checkpoints(steps=PYTHIA_STEPS, depths=None, **info):
    """Weights only."""
    layout = layout_of({"layers": 4} if depths is None else depths, "unknown")
    recorder = Recorder(layout, Info(**{"name": "series", "kind": "checkpoints", **info}))
    numbers = _Numbers(layout, 1.0, 0)
    for before, step in zip([None, *steps], steps, strict=False):
        values = {"param_norm": numbers.norms(step)}
        if before is not None:
            values["distance"] = numbers.noisy(
                numbers.parameters, numbers.weights * (step - before) ** 0.5 / 100
            )
        recorder.add_step(step, values)
    return recorder.run()
