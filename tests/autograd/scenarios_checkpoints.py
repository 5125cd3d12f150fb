"""Both kinds of checkpoint."""

import contextlib

from tests.autograd.scenario import fails, gives, leaf, name, on_backward


def checkpoint(torch, reentrant, *args, **kwargs):
    return torch.utils.checkpoint.checkpoint(*args, use_reentrant=reentrant, **kwargs)


def both_kinds(scenario):
    return lambda torch: [scenario(torch, reentrant) for reentrant in (False, True)]


@gives(
    [
        [[-17.8199, -4.656], [-5.6577, -0.3493], "text", [True, True]],
        [[-17.8199, -4.656], [-5.6577, -0.3493], "text", [False, True]],
    ]
)
@both_kinds
def arguments_parameters_and_outputs(torch, reentrant):
    def block(x, scale, nothing, constant):
        calls.append(torch.is_grad_enabled())
        return (x * w).sin() * scale, "text", constant * 2, x * x

    x, w, calls = leaf(torch), leaf(torch, 3, 4), []
    a, text, _, _ = checkpoint(torch, reentrant, block, x, 2, None, torch.ones(1))
    (a * w).sum().backward()
    return x.grad, w.grad, text, calls


@gives([[[10, 160], "RuntimeError"], [[10, 160], "RuntimeError"]])
@both_kinds
def nested_and_retained(torch, reentrant):
    x = leaf(torch)
    y = checkpoint(torch, reentrant, lambda a: checkpoint(torch, reentrant, lambda b: b * b, a * a) * a, x).sum()
    y.backward(retain_graph=True)
    y.backward()
    return x.grad, fails(y.backward, "retain_graph")


@gives([["ok", "ok"], ["RuntimeError", "RuntimeError"]])
@both_kinds
def under_grad_and_inputs(torch, reentrant):
    x = leaf(torch)
    y = checkpoint(torch, reentrant, lambda a: a * a, x).sum()
    return (
        fails(lambda: torch.autograd.grad(y, x, retain_graph=True), "use_reentrant"),
        fails(lambda: y.backward(inputs=[x]), "use_reentrant"),
    )


@gives([[True, True], [True, True]])
@both_kinds
def random_draws_are_replayed(torch, reentrant):
    x = leaf(torch, 1, 1)
    torch.manual_seed(0)
    torch.rand(2)
    expected = torch.rand(2).tolist(), torch.rand(2).tolist()
    torch.manual_seed(0)
    y = checkpoint(torch, reentrant, lambda a: a * torch.rand(2), x)
    between = torch.rand(2).tolist()
    y.sum().backward()
    return x.grad.tolist() == y.tolist(), (between, torch.rand(2).tolist()) == expected


@gives(["RuntimeError", "RuntimeError"])
@both_kinds
def a_changed_input_is_an_error(torch, reentrant):
    x = leaf(torch) * 1
    y = checkpoint(torch, reentrant, lambda a: (a * 2).sin(), x)
    x.add_(1)
    return fails(y.sum().backward, "modified")


@gives([[8, 10], [8, 10]])
@both_kinds
def writes_and_views_inside(torch, reentrant):
    def block(a):
        b = a * 2
        b[:1].mul_(a[1:])
        return b.relu_() * a

    x = leaf(torch)
    checkpoint(torch, reentrant, block, x).sum().backward()
    return x.grad


@gives([[["w", "x"], [2, 4], [2, 4]], [["w", "x"], [2, 4], [2, 4]]])
@both_kinds
def hooks_run_once(torch, reentrant):
    x, w, log = leaf(torch), leaf(torch), []
    for label, tensor in (("x", x), ("w", w)):
        tensor.register_hook(lambda g, label=label: log.append(label) or g * 2)
    checkpoint(torch, reentrant, lambda a: a * w, x).sum().backward()
    return sorted(log), x.grad, w.grad


@gives([[[1, 1], False], [[1, 1], False]])
@both_kinds
def identity_and_no_grad(torch, reentrant):
    x = leaf(torch)
    checkpoint(torch, reentrant, lambda a: a, x).sum().backward()
    with torch.no_grad():
        return x.grad, checkpoint(torch, reentrant, torch.sin, x).requires_grad


@gives([[-0.4947, 0.2832], [-0.4947, 0.2832]])
@both_kinds
def in_sequence(torch, reentrant):
    x = leaf(torch)
    layers = [torch.sin, torch.exp, torch.cos, torch.tanh, torch.sin]
    torch.utils.checkpoint.checkpoint_sequential(layers, 2, x, use_reentrant=reentrant).sum().backward()
    return x.grad


@gives([[[2, 3], [2, 3]], [[2, 3], [2, 3]]])
@both_kinds
def a_non_leaf_from_outside(torch, reentrant):
    x, w = leaf(torch), leaf(torch)
    outside = w + 1
    (checkpoint(torch, reentrant, lambda a: a * outside, x) + outside).sum().backward()
    return x.grad, w.grad


@gives([29.56, "ValueError"])
def second_order_keywords_and_structures(torch):
    x = leaf(torch)
    y = checkpoint(torch, False, lambda items, power: {"y": items[0].exp() ** power}, [x], power=2)["y"]
    (first,) = torch.autograd.grad(y[0], x, create_graph=True)
    second = round(torch.autograd.grad(first[0], x)[0][0].item(), 2)
    return second, fails(lambda: checkpoint(torch, True, lambda a, power: a, x, power=2))


@gives([9, 36])
def a_pass_inside_the_function(torch):
    def block(a):
        (slope,) = torch.autograd.grad((a**3).sum(), a, create_graph=True)
        return slope * a

    x = leaf(torch)
    checkpoint(torch, False, block, x).sum().backward()
    return x.grad


@gives(["end", "end", "end", "end", "end"])
def recomputation_stops_early(torch):
    def block(a):
        b = a.sin()
        log.append("end")
        return b + 1

    x, log = leaf(torch), []
    checkpoint(torch, False, block, x).sum().backward()
    checkpoint(torch, False, block, x, early_stop=False).sum().backward()
    with torch.utils.checkpoint.set_checkpoint_early_stop(False):
        y = checkpoint(torch, False, block, x)
    y.sum().backward()
    return log


@gives([["forward", "again"], "ValueError", "ValueError"])
def options(torch):
    @contextlib.contextmanager
    def noted(label):
        log.append(label)
        yield

    def contexts():
        return noted("forward"), noted("again")

    x, log = leaf(torch), []
    checkpoint(torch, False, torch.sin, x, context_fn=contexts).sum().backward()
    checkpoint(torch, False, torch.sin, x, determinism_check="none", debug=False).sum().backward()
    return (
        log,
        fails(lambda: checkpoint(torch, True, torch.sin, x, context_fn=contexts)),
        fails(lambda: checkpoint(torch, False, torch.sin, x, determinism_check="some")),
    )


@gives(["CheckpointError", "CheckpointError"])
def a_function_that_changes_its_mind(torch):
    def run(second):
        blocks = iter([lambda a: a.sin().sin(), second])
        return fails(checkpoint(torch, False, lambda a: next(blocks)(a), leaf(torch)).sum().backward)

    return run(torch.sin), run(lambda a: a[:1].sin().sin())


@gives([[2, 4], [2, 4], "CheckpointFunctionBackward"])
def saved_values_can_be_read(torch):
    y = checkpoint(torch, False, lambda a: (a * 2).sin(), leaf(torch))
    return y.grad_fn._saved_self, y.grad_fn._saved_self, name(checkpoint(torch, True, torch.sin, y).grad_fn)


@gives([["pack", "unpack"], [0.2645, -0.1801]])
def outer_hooks_pack_the_inputs(torch):
    x, log = leaf(torch), []
    with torch.autograd.graph.saved_tensors_hooks(
        lambda t: log.append("pack") or t, lambda t: log.append("unpack") or t
    ):
        y = checkpoint(torch, False, lambda a: a.sin().sin().sin(), x)
    y.sum().backward()
    return log, x.grad


@gives([[True, False, False], True])
def validity(torch):
    valid = getattr(torch.autograd, "is_checkpoint_valid", None) or torch.autograd._is_checkpoint_valid
    x, log = leaf(torch), []
    y = on_backward(torch, lambda g: log.append(valid()) or g, x).sum()
    y.backward(retain_graph=True)
    y.backward(retain_graph=True, inputs=[x])
    torch.autograd.grad(y, x)
    return log, valid()


@gives("RuntimeError")
def a_function_that_writes_to_its_input(torch):
    return fails(checkpoint(torch, False, lambda a: a.mul_(2).sin(), leaf(torch) * 1).sum().backward, "modified")


@gives([1, 2], pytorch=None)
def a_reentrant_checkpoint_of_constants_still_trains_its_parameters(torch):
    w = leaf(torch)
    (checkpoint(torch, True, lambda a: a * w, torch.tensor([1.0, 2.0])) + leaf(torch)).sum().backward()
    return w.grad


@gives([[False, "RuntimeError"], [False, "RuntimeError"]])
@both_kinds
def nothing_to_differentiate(torch, reentrant):
    constant = checkpoint(torch, reentrant, torch.sin, torch.ones(1))
    return constant.requires_grad, fails(checkpoint(torch, reentrant, torch.detach, leaf(torch)).sum().backward)


@gives([[[1, 8], [3, 12]], [[3, 12], [6, 12]]])
def in_forward_mode(torch):
    forward_ad = torch.autograd.forward_ad
    with forward_ad.dual_level():
        x = forward_ad.make_dual(leaf(torch), torch.ones(2))
        y = checkpoint(torch, False, lambda a: a * a * a, x)
        return forward_ad.unpack_dual(y), forward_ad.unpack_dual(torch.autograd.grad(y.sum(), x)[0])


@gives("RuntimeError", pytorch="ok")
def a_reentrant_checkpoint_refuses_a_second_order(torch):
    return fails(lambda: checkpoint(torch, True, torch.sin, leaf(torch)).sum().backward(create_graph=True))


@gives("RuntimeError", pytorch="ok")
def a_write_to_a_tensor_that_was_saved_inside(torch):
    return fails(checkpoint(torch, False, lambda a: a.exp().mul_(2).sin(), leaf(torch)).sum().backward, "modified")
