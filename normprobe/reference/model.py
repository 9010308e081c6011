"""The reference Transformer."""

from contextlib import ExitStack
from typing import Any, cast

import torch
from torch import Tensor, nn

from normprobe.errors import NormProbeError
from normprobe.reference.blocks import Sublayer
from normprobe.reference.config import Config
from normprobe.reference.design import Place, Variant
from normprobe.reference.embedding import Embedding, Head
from normprobe.reference.presets import Matrix
from normprobe.reference.stacks import Stack, build_stack
from normprobe.reference.variants import find_variant


class Transformer(nn.Module):
    """An encoder, a decoder-only model or an encoder-decoder, in one normalization design.

    With the same `seed`, variants whose embeddings are alike start from the same random draws.
    `sample` holds the arguments of one forward pass, for a variant that profiles itself (Admin);
    by default that pass is on random tokens.
    """

    def __init__(
        self,
        variant: str | Variant,
        config: Config | None = None,
        *,
        seed: int = 0,
        sample: tuple[Tensor, Tensor | None] | None = None,
    ) -> None:
        super().__init__()
        self.variant = variant = find_variant(variant) if isinstance(variant, str) else variant
        self.config = config = config or Config()
        variant.check(config)
        generator = torch.Generator().manual_seed(seed)
        width = config.width - variant.compressed
        self.embedding = Embedding(variant, config, width, generator)
        self.encoder = self.decoder = None
        if config.has_encoder:
            self.encoder = build_stack(variant, Place(config, "encoder", width), generator)
        if config.has_decoder:
            self.decoder = build_stack(variant, Place(config, "decoder", width), generator)
        self.head = Head(variant, config, self.embedding, generator)
        self._draw_blocks(generator)
        if variant.profiled:
            tokens = torch.randint(config.vocabulary, (8, config.context), generator=generator)
            self._profile(sample or (tokens, tokens.flip(0) if len(self.stacks) == 2 else None))

    @property
    def stacks(self) -> list[Stack]:
        return [stack for stack in (self.encoder, self.decoder) if stack is not None]

    def forward(self, tokens: Tensor, source: Tensor | None = None) -> Tensor:
        """Logits for (batch, time) `tokens`. An encoder-decoder's encoder reads `source`."""
        logits: Tensor = self.head(self.features(tokens, source))
        return logits

    def features(self, tokens: Tensor, source: Tensor | None = None) -> Tensor:
        """What the head receives."""
        *first, last = self.stacks
        if bool(first) != (source is not None):
            raise NormProbeError("An encoder-decoder takes `source`, and no other stack does.")
        longest = max(given.shape[1] for given in (tokens, source) if given is not None)
        if longest > self.config.context:
            raise NormProbeError(f"{longest} tokens exceed the context of {self.config.context}.")
        memory = first[0](self.embedding(source)) if first else None
        states: Tensor = last(self.embedding(tokens), memory)
        return states

    @torch.no_grad()
    def _draw_blocks(self, generator: torch.Generator) -> None:
        layers = []
        for sublayer in _sublayers(self):
            for name, layer in sublayer.branch.named_children():
                if isinstance(layer, nn.Linear):
                    matrix = cast(Matrix, name)
                    self.config.preset.draw(matrix, layer, generator)
                    layer.weight *= self.variant.gain(sublayer.place, matrix)
                    layers.append(layer)
        if self.variant.reparametrize is not None:
            # torch's spectral norm takes no generator, so it draws from a fork of the global one.
            with torch.random.fork_rng(devices=[]):
                torch.set_rng_state(generator.get_state())
                for layer in layers:
                    self.variant.reparametrize(layer)

    @torch.no_grad()
    def _profile(self, sample: tuple[Tensor, Tensor | None]) -> None:
        """Admin: as the pass goes, set each ω to √(Var(ω·x) + Var(f)) of the sub-layer before."""
        variances: list[Tensor] = []

        def start_chain(stack: nn.Module, inputs: Any) -> None:
            variances[:] = [torch.ones(())]

        def set_omega(sublayer: Sublayer, inputs: Any) -> None:
            sublayer.get_parameter("skip_scale.weight").fill_(torch.stack(variances).sum().sqrt())
            variances.clear()

        def note_variance(module: nn.Module, inputs: Any, output: Tensor) -> None:
            variances.append(output.var())

        with ExitStack() as hooks:
            for stack in self.stacks:
                hooks.enter_context(stack.register_forward_pre_hook(start_chain))
            for sublayer in _sublayers(self):
                hooks.enter_context(sublayer.register_forward_pre_hook(set_omega))
                for term in (sublayer.skip_scale, sublayer.branch):
                    hooks.enter_context(term.register_forward_hook(note_variance))
            self.features(*sample)


def _sublayers(model: nn.Module) -> list[Sublayer]:
    return [module for module in model.modules() if isinstance(module, Sublayer)]
