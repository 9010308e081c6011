"""Pins the private torch behaviour that the probe relies on, so that a new torch fails loudly."""

import torch
from torch.utils.checkpoint import checkpoint

from normprobe.probe import private


def test_our_callback_runs_after_those_that_are_queued_later():
    order, x = [], torch.ones(1, requires_grad=True)
    engine = torch.autograd.Variable._execution_engine
    y = x * 2
    y.register_hook(lambda _: private.after_backward(lambda: order.append("ours")))
    x.register_hook(lambda _: engine.queue_callback(lambda: order.append("theirs")))
    y.backward()
    assert order == ["theirs", "ours"]


def test_recomputation_and_a_reentrant_forward_can_be_told():
    seen = []

    def layer(x):
        seen.append((private.in_reentrant_forward(), private.backward_task() >= 0))
        return x.sin()

    x = torch.ones(1, requires_grad=True)
    checkpoint(layer, x, use_reentrant=True).backward()
    checkpoint(layer, x, use_reentrant=False).backward()
    for context in (torch.no_grad, torch.inference_mode):
        with context():
            layer(x)
    assert seen == [
        (True, False),
        (False, True),
        (False, False),
        (False, True),
        *[(False, False)] * 2,
    ]


def test_autograd_grad_can_be_told_from_backward():
    seen, x = [], torch.ones(1, requires_grad=True)
    for run in (lambda y: y.backward(), lambda y: torch.autograd.grad(y, x)):
        y = x * 2
        y.register_hook(lambda _: seen.append(private.backward_accumulates()))
        run(y)
    assert seen == [True, False]


def test_views_versions_and_scales():
    base = torch.ones(4)
    before = private.version(base)
    assert private.view_base(base.view(2, 2).mul_(2)) is base
    assert private.version(base) > before
    scaler = torch.amp.GradScaler("cpu", init_scale=8.0)
    scaler.scale(base)
    assert torch.equal(private.current_scale(scaler), torch.tensor(8.0).double())


def test_symbolic_values_and_compiled_modules_are_recognized():
    seen = []
    torch.vmap(lambda x: seen.append(private.values_are_symbolic()) or x)(torch.ones(2))
    assert seen == [True] and not private.values_are_symbolic()
    plain, in_place, forward = (torch.nn.Linear(1, 1) for _ in range(3))
    in_place.compile()
    forward.forward = torch.compile(forward.forward)
    modules = (plain, in_place, forward, torch.compile(plain))
    assert [private.is_compiled(module) for module in modules] == [False, True, True, True]


def test_the_compilers_setting_is_restored():
    before = torch._dynamo.config.skip_nnmodule_hook_guards
    with private.compiler_sees_hooks(), private.compiler_sees_hooks():
        assert not torch._dynamo.config.skip_nnmodule_hook_guards
    assert torch._dynamo.config.skip_nnmodule_hook_guards == before


def test_a_gradient_hook_fires_and_leaves_room_for_the_users_own():
    seen, y = [], torch.ones(1, requires_grad=True) * 2
    private.hook_gradient(y, lambda gradient: seen.append(("ours", float(gradient))))
    y.register_hook(lambda gradient: seen.append(("theirs", float(gradient))))
    private.hook_gradient(y, lambda gradient: seen.append(("again", float(gradient))))
    (3 * y).backward()
    assert seen == [("ours", 3), ("theirs", 3), ("again", 3)]
