"""A model's tree of modules, in one form whether it comes from a live model or from names."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property

from torch import nn

Shape = tuple[int, ...]

_WRAPPED_AS = ("_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module", "_forward_module")
_WRAP_AS_MODULE = {"DistributedDataParallel", "DataParallel", "DeepSpeedEngine"}
_NORM_CLASS = re.compile(r"Norm(?![a-z])|Normalization")
_NORM_NAME = re.compile(r"norm|(^|_)ln(\d|_|f|$)", re.IGNORECASE)
_ATTENTION = re.compile(r"attn|attention|(^|_)(att|mha|qkv|query|q_proj)($|_)", re.IGNORECASE)


@dataclass(eq=False)
class Part:
    """A module. `name` is its path with wrappers left out, and `shapes` its own parameters."""

    name: str
    module: nn.Module | None = field(default=None, repr=False)
    children: dict[str, "Part"] = field(default_factory=dict, repr=False)
    shapes: dict[str, Shape] = field(default_factory=dict, repr=False)

    @property
    def key(self) -> str:
        return self.name.rpartition(".")[2]

    @property
    def kind(self) -> str:
        return "" if self.module is None else type(self.module).__name__.removeprefix("FSDP")

    def path(self, key: str) -> str:
        return f"{self.name}.{key}" if self.name else key

    def walk(self) -> Iterator["Part"]:
        yield self
        for child in self.children.values():
            yield from child.walk()

    @cached_property
    def is_norm(self) -> bool:
        if any(child.matrices for child in self.children.values()):
            return False
        vectors_only = all(len(shape) < 2 for shape in self.shapes.values())
        if _NORM_CLASS.search(self.kind) and not isinstance(self.module, nn.Linear | nn.Embedding):
            return vectors_only or set(self.shapes) <= {"weight", "bias"}
        return bool(self.shapes) and vectors_only and bool(_NORM_NAME.search(self.key))

    @cached_property
    def matrices(self) -> list[Shape]:
        """The shapes of all weights of two or more dimensions, here and below."""
        own = [] if self.is_norm else [shape for shape in self.shapes.values() if len(shape) > 1]
        return own + [shape for child in self.children.values() for shape in child.matrices]

    @cached_property
    def norms(self) -> int:
        return 1 if self.is_norm else sum(child.norms for child in self.children.values())

    @cached_property
    def names_attention(self) -> bool:
        named = _ATTENTION.search(self.key) or _ATTENTION.search(self.kind)
        below = any(child.names_attention for child in self.children.values())
        return bool(self.matrices) and (bool(named) or below)

    @cached_property
    def signature(self) -> tuple[object, ...]:
        """Equal for parts that are built alike."""
        # One activation module may serve all blocks, and then only the first one has it here.
        weighted = {k: c for k, c in self.children.items() if c.shapes or c.children or c.is_norm}
        inside = sorted((key, hash(child.signature)) for key, child in weighted.items())
        return (self.kind, *sorted(self.shapes), *inside)


def strip_wrappers(name: str) -> str:
    """A parameter or module name without the segments that compile, FSDP and the like add."""
    return ".".join(key for key in name.split(".") if key not in _WRAPPED_AS)


def wrapper_chain(module: nn.Module) -> list[nn.Module]:
    """`module`, then whatever it wraps, down to the module that the user built."""
    kinds = {kind.__name__ for kind in type(module).__mro__}
    if "PeftModel" in kinds:
        return [module, *wrapper_chain(type(module).get_base_model(module))]  # type: ignore[attr-defined]
    for key in ("module",) if kinds & _WRAP_AS_MODULE else _WRAPPED_AS:
        if (inner := module._modules.get(key)) is not None:
            return [module, *wrapper_chain(inner)]
    return [module]


def part_tree(model: nn.Module) -> Part:
    """Like `named_modules()`, a module that is registered twice appears under its first name."""
    seen: set[int] = set()

    def build(name: str, outer: nn.Module) -> Part:
        chain = wrapper_chain(outer)
        part = Part(name, chain[-1])
        seen.update(map(id, chain))
        part.shapes = {key: _shape(p) for key, p in own_parameters(chain[-1]).items()}
        children = dict(chain[-1]._modules)
        children.pop("parametrizations", None)
        for wrapper in chain[:-1]:  # PEFT keeps trainable prompts on its wrapper.
            children |= {k: m for k, m in wrapper._modules.items() if k == "prompt_encoder"}
        for key, child in children.items():
            if child is not None and id(wrapper_chain(child)[-1]) not in seen:
                part.children[key] = build(part.path(key), child)
        return part

    return build("", model)


def own_parameters(module: nn.Module) -> dict[str, nn.Parameter]:
    """A module's parameters, with those that a parametrization such as weight norm has moved."""
    own = {key: value for key, value in module._parameters.items() if value is not None}
    if (moved := module._modules.get("parametrizations")) is not None:
        own |= dict(moved.named_parameters("parametrizations"))
    return own


def part_tree_from_names(shapes: Mapping[str, Shape]) -> Part:
    root = Part("")
    for name, shape in shapes.items():
        path, moved, rest = name.partition(".parametrizations.")
        *keys, last = name.split(".") if not moved else [*path.split("."), moved[1:] + rest]
        part = root
        for key in keys:
            part = part.children.get(key) or part.children.setdefault(key, Part(part.path(key)))
        part.shapes[last] = tuple(shape)
    return root


def _shape(parameter: nn.Parameter) -> Shape:
    if nn.parameter.is_lazy(parameter):
        return (0, 0)
    # DeepSpeed's stage 3 leaves an empty tensor in place, and notes the true shape on it.
    return tuple(getattr(parameter, "ds_shape", parameter.shape))
