"""Each design's forward pass, written out from its paper over a dict of weights.

Nothing here calls the reference model's modules or reads its variant table.
"""

import math

import torch

EPS = 1e-5


def standardize(x, dims=-1):
    centred = x - x.mean(dims, keepdim=True)
    return centred / (centred.pow(2).mean(dims, keepdim=True) + EPS).sqrt()


def xu(x, detach=False):
    mean, std = x.mean(-1, keepdim=True), x.std(-1, keepdim=True)
    return (x - mean.detach()) / (std.detach() + EPS) if detach else (x - mean) / (std + EPS)


class Equations:
    def __init__(self, variant, weights, stack, depth, width, heads):
        self.variant, self.w, self.stack = variant, weights, stack
        self.depth, self.width, self.heads = depth, width, heads

    def norm(self, name, x):
        gain, bias = self.w.get(f"{name}.weight"), self.w.get(f"{name}.bias")
        match self.variant:
            case "scalenorm":
                return gain * x / x.norm(dim=-1, keepdim=True)
            case "rmsnorm":
                return gain * x / (x.pow(2).mean(-1, keepdim=True) + EPS).sqrt()
            case "pre-crmsnorm":
                whole = torch.cat([x, -x.sum(-1, keepdim=True)], -1)
                return standardize(whole)[..., :-1]
            case "adanorm":
                return 2 * (1 - xu(x).detach() / 10) * xu(x)
            case "ln-simple":
                return xu(x)
            case "detachnorm":
                return xu(x, detach=True)
            case "batchnorm":
                return gain * standardize(x, (0, 1)) + bias
            case "instancenorm":
                return gain * standardize(x, 1) + bias
            case "groupnorm":
                return gain * torch.cat([standardize(g) for g in x.chunk(4, -1)], -1) + bias
            case "dyt":
                return gain * torch.tanh(self.w[f"{name}.alpha"] * x) + bias
        return gain * standardize(x) + bias

    def linear(self, name, x):
        stored = f"{name}.parametrizations.weight"
        if self.variant == "weightnorm":
            v = self.w[f"{stored}.original1"]
            weight = self.w[f"{stored}.original0"] * v / v.norm(dim=1, keepdim=True)
        elif self.variant == "spectralnorm":
            weight = self.w[f"{stored}.original"]
            weight = weight / torch.linalg.svdvals(weight)[0]
        else:
            weight = self.w[f"{name}.weight"]
        return x @ weight.T + self.w.get(f"{name}.bias", 0)

    def attention(self, name, x, source, causal):
        own = ".attention." in name
        queries = self.linear(f"{name}.query", x).chunk(self.heads, -1)
        keys = self.linear(f"{name}.key", source).chunk(self.heads, -1)
        values = self.linear(f"{name}.value", source).chunk(self.heads, -1)
        heads = []
        for head, (q, k, v) in enumerate(zip(queries, keys, values, strict=True)):
            if self.variant == "qk-norm":
                q, k = self.norm(f"{name}.query_norm", q), self.norm(f"{name}.key_norm", k)
            logits = q @ k.mT / math.sqrt(q.shape[-1])
            if self.variant == "res-post-norm":
                cosines = torch.cosine_similarity(q[:, :, None], k[:, None], dim=-1)
                logits = cosines * self.w[f"{name}.log_scale"][head].exp().clamp(max=100)
            if causal:
                logits = logits + torch.full_like(logits, -math.inf).triu(1)
            heads.append(logits.softmax(-1) @ v)
            if self.variant == "normformer" and own:
                heads[-1] = heads[-1] * self.w[f"{name}.head_scale.weight"][head]
        joined = torch.cat(heads, -1)
        if self.variant == "sub-ln" and own:
            joined = self.norm(f"{name}.inner_norm", joined)
        return self.linear(f"{name}.output", joined)

    def ffn(self, name, x):
        hidden = self.linear(f"{name}.up", x).clamp(min=0)
        if self.variant in ("normformer", "sub-ln"):
            hidden = self.norm(f"{name}.inner_norm", hidden)
        return self.linear(f"{name}.down", hidden)

    def deepnorm_alpha(self, stack):
        n = m = self.depth
        if self.stack != "encoder-decoder":
            return (2 * n) ** (1 / 4)
        return 0.81 * (n**4 * m) ** (1 / 16) if stack == "encoder" else (3 * m) ** (1 / 4)

    def sublayer(self, stack, index, kind, x, block_input, memory):
        """The new stream, and the branch that ResiDual would keep."""
        name = f"{stack}.blocks.{index}.{kind}"

        def f(h):
            if kind == "ffn":
                return self.ffn(f"{name}.branch", h)
            if kind == "cross_attention":
                return self.attention(f"{name}.branch", h, memory, causal=False)
            return self.attention(f"{name}.branch", h, h, causal=stack == "decoder")

        def ln(slot, h):
            return self.norm(f"{name}.{slot}_norm", h)

        match self.variant, kind:
            case (("b2t" | "b2t-rescaled"), "ffn"):
                return ln("post", block_input + x + f(x)), None
            case (("post-ln" | "b2t" | "b2t-rescaled" | "residual" | "dlcl"), _):
                return ln("post", x + f(x)), f(x)
            case "mix-ln", _ if index < self.depth / 4:
                return ln("post", x + f(x)), None
            case "deepnorm", _:
                return ln("post", self.deepnorm_alpha(stack) * x + f(x)), None
            case "admin", _:
                return ln("post", self.w[f"{name}.skip_scale.weight"] * x + f(x)), None
            case ("normformer", "attention") | ("peri-ln", _):
                return x + ln("out", f(ln("in", x))), None
            case "normformer", "ffn":
                return self.w[f"{name}.skip_scale.weight"] * x + f(ln("in", x)), None
            case "res-post-norm", _:
                return x + ln("out", f(x)), None
            case "layernorm-scaling", _:
                return x + f(ln("in", x) / math.sqrt(index + 1)), None
            case "rezero", _:
                gate = self.w[f"{stack}.blocks.{index}.attention.branch_scale.weight"]
                return x + gate * f(x), None
            case "layerscale", _:
                return x + self.w[f"{name}.branch_scale.weight"] * f(ln("in", x)), None
        return x + f(ln("in", x)), None

    def run_stack(self, stack, x, memory=None):
        kinds = ["attention", "ffn"] if memory is None else ["attention", "cross_attention", "ffn"]
        dual, outputs = x, [x]
        for index in range(self.depth):
            block_input = x
            for kind in kinds:
                x, branch = self.sublayer(stack, index, kind, x, block_input, memory)
                if self.variant == "residual":
                    dual = dual + branch
            if self.variant == "dlcl":
                outputs.append(x)
                mixed = torch.stack(outputs, -1) @ self.w[f"{stack}.blocks.{index}.mix"]
                x = self.norm(f"{stack}.blocks.{index}.mix_norm", mixed)
        if self.variant == "residual":
            return x + self.norm(f"{stack}.final_norm", dual)
        bare = ("post-ln", "deepnorm", "admin", "b2t", "b2t-rescaled", "dlcl", "rezero")
        return x if self.variant in bare else self.norm(f"{stack}.final_norm", x)

    def token_matrix(self, name):
        matrix = self.w[f"{name}.weight"]
        return matrix / matrix.norm(dim=1, keepdim=True) if self.variant == "scalenorm" else matrix

    def embed(self, tokens):
        rows = self.token_matrix("embedding")[tokens] * math.sqrt(self.width)
        return rows + self.w["embedding.positions"][: tokens.shape[1]]

    def logits(self, tokens, source):
        if self.stack == "encoder-decoder":
            memory = self.run_stack("encoder", self.embed(source))
            states = self.run_stack("decoder", self.embed(tokens), memory)
        else:
            states = self.run_stack(self.stack, self.embed(tokens))
        return states @ self.token_matrix("head").T
