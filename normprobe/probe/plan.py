"""What is known of the model's structure, and so which modules are hooked and read."""

from collections.abc import Iterator, Sequence
from itertools import chain

from torch import Tensor, nn

from normprobe.probe import private, shards
from normprobe.probe.compiled import Inputs
from normprobe.probe.hooks import HookSet, ModuleHook, Reader
from normprobe.probe.rehearsal import rehearse
from normprobe.probe.schedule import Tier, tier_of
from normprobe.structure import Point, Trace, outline_of, wrapper_chain


class Plan:
    """Starts from the module tree, and learns the rest from the first pass through a block."""

    def __init__(
        self, model: nn.Module, blocks: Sequence[Sequence[nn.Module]] | None, reader: Reader
    ) -> None:
        self._model, self._blocks = model, blocks
        self.outline = outline_of(model, blocks)
        *wrappers, self._root = wrapper_chain(model)
        peft = [wrapper for wrapper in wrappers if hasattr(type(wrapper), "get_base_model")]
        self.hooks = HookSet(peft, reader)
        self.discovering = True
        self.watching = self.is_compiled = self.saw_mask = False
        self.parameter_names: dict[int, str] = {}
        self.tensor_parallel = 1
        #: The last dimension of each module's output, for the head's sake.
        self.widths: dict[str, int | None] = {}
        self._trace: Trace | None = None
        self._take_stock()

    def redraw(self) -> None:
        """Start again from the module tree. What was learnt holds if the names are the same."""
        earlier, self.outline = self.outline, outline_of(self._model, self._blocks)
        if earlier.parts.keys() != self.outline.parts.keys():
            self.discovering, self._trace = True, None
        self._take_stock()

    def adopt_parameters(self, names: dict[int, str], tensor_parallel: int) -> None:
        self.parameter_names, self.tensor_parallel = names, tensor_parallel
        # Sequence parallelism is the one style that puts the norms on the tensor-parallel mesh.
        self._sequence_parallel = tensor_parallel > 1 and any(
            shards.mesh_size(parameter) >= max(map(shards.mesh_size, self._model.parameters()))
            for part in self.outline.parts.values()
            if part.is_norm and part.module is not None
            for parameter in part.module.parameters()
        )

    def _take_stock(self) -> None:
        self.hooks.fit(self.outline)
        modules = list(self._model.modules())
        self._has_fast_path = any(isinstance(m, nn.TransformerEncoderLayer) for m in modules)
        self._tables = [module._modules for module in modules if module._modules]
        self._children = list(self._current_children())
        self._resurvey()

    @property
    def is_stale(self) -> bool:
        """A module has been added, removed, wrapped or replaced."""
        return list(self._current_children()) != self._children

    def _resurvey(self) -> None:
        self.survey = self.outline.survey(self._trace)
        sites = self.survey.layout.sites
        self._tiers = {
            point: min(tier_of(sites[name]) for name in names)
            for point, names in self.survey.points.items()
        }
        self.follows_joins = any(point.joins for point in self._tiers)
        hooks = self.hooks.by_name
        for hook in hooks.values():
            hook.is_tapped, hook.tier = False, Tier.DETAIL
            if hook.is_block and self._trace is not None:
                hook.stream = self._trace.streams.get(hook.part.kind, hook.stream)
        self._standing = {*self.hooks.holders, *(h for h in hooks.values() if h.is_block)}
        for point, tier in self._tiers.items():
            if tier < Tier.DETAIL and point.module in hooks:
                self._standing.add(hook := hooks[point.module])
                hook.is_tapped |= point.joins == 0
                hook.tier = min(hook.tier, tier)
        heads = [site.name for site in self.survey.layout.of_kind("module") if site.role == "head"]
        self.head = hooks.get(heads[0]) if heads else None
        if self.head is not None:
            self.hooks.follow_last_stack(self.head)
        self.watch(self.watching)

    def learn(self, trace: Trace) -> None:
        blocks = self.outline.owners
        if not blocks or any(call.module in blocks and call.end >= 0 for call in trace.calls):
            self.discovering, self._trace = False, trace
            self._resurvey()

    def rehearse(self, module: nn.Module, inputs: Inputs) -> None:
        self.discovering = False
        if (trace := rehearse(self.outline, module, inputs)) is not None:
            self.learn(trace)

    def watch(self, wanted: bool) -> None:
        """A watched pass hooks every module and sees every operation. Compiled code cannot be."""
        if wanted and not self.is_compiled:
            self.is_compiled = any(map(private.is_compiled, self._root.modules()))
        self.watching = wanted and not self.is_compiled
        everything = {*self.hooks.by_name.values(), *self._standing} if self.watching else None
        self.hooks.install(everything or self._standing)

    def step_aside(self) -> None:
        """Unhook the blocks for validation, or torch's own layers would leave their fast path."""
        if self._has_fast_path and not self.is_compiled:
            self.hooks.install(self.hooks.holders)

    def step_back_in(self) -> None:
        if self._has_fast_path:
            self.watch(self.watching)

    def is_read(self, point: Point, tier: Tier) -> bool:
        needs = self._tiers.get(point._replace(repeat=None), self._tiers.get(point))
        return needs is not None and needs <= tier

    def may_be_norm(self, hook: ModuleHook, point: Point) -> bool:
        if self.discovering:
            return hook.part.is_norm or (bool(hook.part.shapes) and not hook.part.matrices)
        return "norm" in self._roles_at(point)

    def may_be_stream(self, point: Point, opens_block: bool) -> bool:
        return opens_block if self.discovering else "block" in self._roles_at(point)

    def knows_replicas(self, activation: Tensor) -> bool:
        """Under sequence parallelism a plain tensor may be a shard or a replica."""
        return not self._sequence_parallel or shards.is_distributed(activation)

    def buffers(self) -> Iterator[Tensor]:
        return self._root.buffers()

    def _roles_at(self, point: Point) -> list[str]:
        return [self.survey.layout.sites[name].role for name in self.survey.sites_at(point)]

    def _current_children(self) -> Iterator[nn.Module | None]:
        return chain.from_iterable(table.values() for table in self._tables)
