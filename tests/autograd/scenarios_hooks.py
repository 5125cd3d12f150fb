"""Hooks on tensors, on nodes, after accumulation, on groups of tensors and on saved tensors."""

from tests.autograd.scenario import dtype_name, fails, function, gives, leaf, name, noting, on_backward


def accumulator_of(torch, x):
    return torch.autograd.graph.get_gradient_edge(x).node


@gives(
    [
        ["y tensor", [1, 1]],
        ["y pre", [[1, 1]]],
        ["y post", [[2, 2], None], [[1, 1]]],
        ["x tensor", [2, 2]],
        ["x pre", [[2, 2]]],
        ["accumulated", [2, 2]],
        ["x post", [], [[2, 2]]],
    ]
)
def order_of_every_kind(torch):
    x, log = leaf(torch), []
    y = x * 2
    for label, node, tensor in (("y", y.grad_fn, y), ("x", accumulator_of(torch, x), x)):
        node.register_hook(noting(log, f"{label} post"))
        node.register_prehook(noting(log, f"{label} pre"))
        tensor.register_hook(noting(log, f"{label} tensor"))
    x.register_post_accumulate_grad_hook(lambda x: log.append(["accumulated", x.grad]))
    y.sum().backward()
    return log


@gives([[[30, 30], [3, 3]], [50, 50], [5, 5], True])
def hooks_chain_and_are_removed(torch):
    x = leaf(torch)
    y = x * 1
    y.retain_grad()
    doubling = y.register_hook(lambda g: g * 2)
    y.register_hook(lambda g: g + 1)
    y.grad_fn.register_prehook(lambda grads: (grads[0] * 10,))
    y.sum().backward(retain_graph=True)
    first = x.grad.tolist(), y.grad.tolist()
    doubling.remove()
    doubling.remove()
    with x.register_hook(lambda g: g * 0):
        pass
    y.sum().backward()
    return first, x.grad, y.grad, isinstance(doubling.id, int)


@gives(["first", "added post", "added below", "added post", "added below"])
def hooks_that_add_and_remove_hooks(torch):
    x, log = leaf(torch), []
    y = x * 1

    def first(grad):
        log.append("first")
        handle.remove()
        x.register_hook(lambda g: log.append("added below"))
        y.grad_fn.register_hook(lambda *_: log.append("added post"))

    handle = y.register_hook(first)
    for _ in range(2):
        y.sum().backward(retain_graph=True)
    return log


@gives(["RuntimeError", "RuntimeError", "TypeError", "TypeError", "RuntimeError"])
def bad_tensor_hooks(torch):
    def returning(value):
        y = leaf(torch) * 1
        y.register_hook(lambda g: value)
        return fails(y.sum().backward)

    values = (torch.ones(3), torch.ones(2, dtype=torch.float64), 1.0, (torch.ones(2),))
    return [*map(returning, values), fails(lambda: torch.ones(1).register_hook(print), "require")]


@gives(
    [
        ["RuntimeError", "TypeError", "RuntimeError", "ok", "TypeError"],
        ["RuntimeError", "TypeError", "RuntimeError", "ok"],
    ]
)
def bad_node_hooks(torch):
    def returning(register, value):
        y = leaf(torch) * leaf(torch)
        getattr(y.grad_fn, register)(lambda *_: value)
        return fails(y.sum().backward)

    ones = torch.ones(2)
    return (
        [returning("register_prehook", each) for each in ((ones, ones), ones, (torch.ones(3),), (None,), (1,))],
        [returning("register_hook", each) for each in ((ones,), ones, (ones, torch.ones(3)), (None, ones))],
    )


@gives([[["tensor", None], ["pre", [None]], ["post", [None, None], [None]], ["accumulated", [1, 2]]], None])
def hooks_on_a_none_gradient(torch):
    x, log = leaf(torch), []
    y = x * 2
    y.register_hook(noting(log, "tensor"))
    y.grad_fn.register_prehook(noting(log, "pre"))
    y.grad_fn.register_hook(noting(log, "post"))
    y.retain_grad()
    x.register_post_accumulate_grad_hook(noting(log, "accumulated"))
    on_backward(torch, lambda g: None, y).sum().backward()
    return log, y.grad


@gives(["RuntimeError", None])
def replacing_a_none_gradient(torch):
    x = leaf(torch)
    x.register_hook(lambda g: torch.ones(2))
    return fails(on_backward(torch, lambda g: None, x).sum().backward, "None"), x.grad


@gives([["c", ["b, unused", None], ["a", 1], ["pre", [1, None, 6]], ["post", [[1, 0, 6]], [1, None, 6]]], [1, 0, 6], 6])
def hooks_on_several_outputs(torch):
    x, log = leaf(torch, 1, 2, 3), []
    a, b, c = x.unbind()
    c.register_hook(lambda g: log.append("c") or g * 2)
    b.register_hook(noting(log, "b, unused"))
    a.register_hook(noting(log, "a"))
    a.grad_fn.register_prehook(noting(log, "pre"))
    a.grad_fn.register_hook(noting(log, "post"))
    c.retain_grad()
    del b
    (a + c * 3).backward()
    return log, x.grad, c.grad


@gives([[[1, 1], [8, 8]], ["a", "b"]])
def hooks_on_several_outputs_under_grad(torch):
    x, log = leaf(torch), []
    a, b = function(torch, lambda ctx, x: (x * 1, x * 2), lambda ctx, g, h: g + 2 * h).apply(x)
    a.register_hook(lambda g: log.append("a") or g * 2)
    b.register_hook(lambda g: log.append("b") or g * 3)
    return torch.autograd.grad((a + b).sum(), (a, x)), log


@gives([5, 5])
def pre_hooks_on_several_outputs(torch):
    x = leaf(torch)
    a, b = function(torch, lambda ctx, x: (x * 1, x * 2), lambda ctx, g, h: g + 2 * h).apply(x)
    a.grad_fn.register_prehook(lambda grads: (grads[0] * 5, None))
    (a + b).sum().backward()
    return x.grad


@gives([[[3, 3]], [], [[30, 30]], [["pre", [[3, 3]]]]])
def hooks_of_an_input_under_grad(torch):
    x, log = leaf(torch), []
    y = x * 2
    y.register_hook(lambda g: g * 3)
    y.grad_fn.register_prehook(noting(log, "pre"))
    x.register_hook(lambda g: g * 5)
    x.register_post_accumulate_grad_hook(noting(log, "accumulated"))
    accumulator = accumulator_of(torch, x)
    accumulator.register_prehook(noting(log, "leaf pre"))
    return torch.autograd.grad(y.sum(), y), list(log), torch.autograd.grad(y.sum(), x), log


@gives([[3, 3], []], pytorch=[[3, 3], [["pre", [[3, 3]]], ["post", [None, None], [[3, 3]]]]])
def hooks_of_a_non_leaf_in_inputs(torch):
    x, log = leaf(torch), []
    y = x * 2
    y.register_hook(lambda g: g * 3)
    y.grad_fn.register_prehook(noting(log, "pre"))
    y.grad_fn.register_hook(noting(log, "post"))
    y.sum().backward(inputs=[y])
    return y.grad, log


@gives([[["post", [[3], [1, 1]], [[1, 1]]], ["post", [[3], None], [[1, 1]]]], [6], None])
def post_hooks_see_fitted_gradients(torch):
    x, w, log = leaf(torch, 1), leaf(torch), []
    y = x * w
    y.grad_fn.register_hook(noting(log, "post"))
    y.grad_fn.register_hook(lambda inputs, outputs: (inputs[0] * 2, None))
    y.sum().backward(retain_graph=True)
    torch.autograd.grad(y.sum(), x)
    return log, x.grad, w.grad


@gives([[["after", [1, 1]], ["before", [2, 2]]], [1, 1]])
def hooks_stay_with_the_old_value(torch):
    x, log = leaf(torch), []
    y = x * 1
    y.register_hook(noting(log, "before"))
    y.retain_grad()
    y.mul_(2)
    y.register_hook(noting(log, "after"))
    y.sum().backward()
    return log, y.grad


@gives([["AsStridedBackward0", ["other, after", [3, 3]], ["base", [8, 8]]], [4, 4], [1, 1], [3, 3]])
def hooks_and_writes_through_a_view(torch):
    log, base = [], leaf(torch) * 1
    view, other = base[:], base[:]
    for label, tensor in (("base", base), ("view", view), ("other", other)):
        tensor.register_hook(noting(log, label))
        tensor.retain_grad()
    view.mul_(2)
    log.append(name(other.grad_fn))
    other.register_hook(noting(log, "other, after"))
    (view + other * 3).sum().backward()
    return log, base.grad, view.grad, other.grad


@gives([["x", [2, 2]], ["x", [4, 4]]])
def a_leafs_hooks_outlive_its_graphs(torch):
    x, log = leaf(torch), []
    x.register_hook(noting(log, "x"))
    (x * 2).sum().backward()
    (x * 3 + x).sum().backward()
    return log


@gives([[2, 8], [[4, 8]]])
def hooks_are_differentiated(torch):
    x = leaf(torch)
    y = x * 1
    handle = y.register_hook(lambda g: g * x)
    (first,) = torch.autograd.grad((y * y).sum(), x, create_graph=True)
    handle.remove()
    return first, torch.autograd.grad(first.sum(), x)


@gives([[12, 24], True, False, True, "RuntimeError"])
def retain_grad(torch):
    x = leaf(torch)
    y = x * 3
    for tensor in (x, y, y):
        tensor.retain_grad()
    (y * y).sum().backward(retain_graph=True)
    (y * y).sum().backward(create_graph=True)
    recorded, x.grad = y.grad.requires_grad, None
    return y.grad, recorded, x.retains_grad, y.retains_grad, fails(torch.ones(1).retain_grad, "requires_grad")


@gives([[[True], [-2, -1], None], "RuntimeError", "RuntimeError", "RuntimeError"])
def post_accumulate_hooks(torch):
    x, log = leaf(torch), []

    def step(tensor):
        log.append(tensor is x)
        with torch.no_grad():
            tensor.sub_(tensor.grad)
        tensor.grad = None

    handle = x.register_post_accumulate_grad_hook(step)
    (x * 2 + x).sum().backward()
    handle.remove()
    x.register_post_accumulate_grad_hook(lambda tensor: tensor * 2)
    return (
        (log, x.tolist(), x.grad),
        fails((x * 2).sum().backward, "None"),
        fails(lambda: (x * 2).register_post_accumulate_grad_hook(print), "leaf"),
        fails(lambda: torch.ones(1).register_post_accumulate_grad_hook(print)),
    )


@gives([[1, 1]], pytorch=[None])
def post_accumulate_hooks_run_after_the_commit(torch):
    x, w, log = leaf(torch), leaf(torch), []
    w.register_post_accumulate_grad_hook(lambda _: log.append(x.grad))
    (x * 1 + w).sum().backward()
    return log


@gives([["all", [[3, 4], [1, 1], [1, 2], None]], ["all", [[3, 4], [1, 1], None, None]]])
def multi_grad_hook_on_all(torch):
    x, w, unused, log = leaf(torch), leaf(torch, 3, 4), leaf(torch), []
    y = x * w
    handle = torch.autograd.graph.register_multi_grad_hook((x, y, w, unused), noting(log, "all"))
    y.sum().backward(retain_graph=True)
    y.sum().backward(retain_graph=True, inputs=[x])
    (leaf(torch) * 2).sum().backward()
    handle.remove()
    y.sum().backward()
    return log


@gives([[["any", [3, 3]], ["any", [3, 3]]], "ValueError"])
def multi_grad_hook_on_any(torch):
    x, w, log = leaf(torch), leaf(torch, 3, 4), []
    register = torch.autograd.graph.register_multi_grad_hook
    register((x, w), noting(log, "any"), mode="any")
    for _ in range(2):
        (x * 2 + w * 3).sum().backward()
    return log, fails(lambda: register((x,), print, mode="some"))


@gives([["all", [1, None, 2]]])
def multi_grad_hook_on_one_nodes_outputs(torch):
    log, (a, b, c) = [], leaf(torch, 1, 2, 3).unbind()
    torch.autograd.graph.register_multi_grad_hook((a, b, c), noting(log, "all"))
    (a + c * 2).backward()
    return log


@gives([["pack", "pack", "pack", "unpack", "unpack", "unpack", "unpack"], "ExpBackward0", 16.31])
def saved_tensor_hooks(torch):
    x, log = leaf(torch), []

    def pack(tensor):
        log.append("pack")
        return tensor.tolist()

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda kept: log.append("unpack") or torch.tensor(kept)):
        y = (x * x).exp() + x
    seen = y.grad_fn.next_functions[0][0]._saved_result
    (first,) = torch.autograd.grad(y.sum(), x, create_graph=True)
    return list(log), name(seen.grad_fn), round(torch.autograd.grad(first[0], x)[0][0].item(), 2)


@gives([[6, 12], [4, 8], [2, 4]])
def the_innermost_saved_tensor_hooks_win(torch):
    hooks, x = torch.autograd.graph.saved_tensors_hooks, leaf(torch)
    with hooks(lambda t: t * 2, lambda t: t):
        with hooks(lambda t: t * 3, lambda t: t):
            inner = x * x
        outer = x * x
    return [torch.autograd.grad(each.sum(), x)[0] for each in (inner, outer, x * x)]


@gives([[10, 20], [[None, True, "CustomBackward"]]])
def saved_tensor_hooks_and_functions(torch):
    def forward(ctx, x):
        y = x * x
        ctx.save_for_backward(x, None, y)
        return y

    def backward(ctx, grad):
        x, nothing, y = ctx.saved_tensors
        log.append((nothing, x.requires_grad, name(y.grad_fn)))
        return grad * x

    x, log = leaf(torch), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: t.detach() * 10, lambda t: t):
        y = function(torch, forward, backward).apply(x)
    y.sum().backward()
    return x.grad, log


@gives(["RuntimeError", "TypeError", "TypeError", "ZeroDivisionError"])
def bad_saved_tensor_hooks(torch):
    def using(pack, unpack):
        x = leaf(torch) * 1
        with torch.autograd.graph.saved_tensors_hooks(pack, unpack):
            y = x.sin()
        y.sum().backward()

    return (
        fails(lambda: using(lambda t: t.mul_(2), lambda t: t), "in place"),
        fails(lambda: using(lambda t: t, lambda t: 1)),
        fails(lambda: using(lambda: 1, lambda t: t)),
        fails(lambda: using(lambda t: t, lambda t: 1 / 0)),
    )


@gives([[True, False, True, None], [False, True, True, "SinBackward0"]])
def what_a_pack_hook_sees(torch):
    x, log = leaf(torch), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: log.append(t) or t, lambda t: t):
        inner = x.sin()
        inner.sin()
    return [(each is x, each is inner, each.requires_grad, name(each.grad_fn)) for each in log]


@gives([[11, 22], "RuntimeError", "RuntimeError"])
def hooks_on_one_saved_tensor(torch):
    x = leaf(torch)
    y = x * x
    saved = y.grad_fn._raw_saved_self
    saved.register_hooks(lambda t: t.detach() * 10, lambda t: t)
    twice = fails(lambda: saved.register_hooks(lambda t: t, lambda t: t))
    y.sum().backward()
    return x.grad, twice, fails(lambda: y.grad_fn._raw_saved_other.register_hooks(lambda t: t, lambda t: t))


@gives([[2, 4], "float32", "RuntimeError"])
def saving_on_the_cpu_and_forbidding_hooks(torch):
    graph, x = torch.autograd.graph, leaf(torch)
    with graph.save_on_cpu():
        y = x * x
    y.sum().backward()
    with graph.disable_saved_tensors_hooks("not here"):
        refusal = fails(graph.save_on_cpu().__enter__, "not here")
    return x.grad, dtype_name(x.grad), refusal


@gives("RuntimeError", pytorch="ok")
def a_write_is_noticed_behind_hooks_that_keep_the_tensor(torch):
    x = leaf(torch) * 1
    with torch.autograd.graph.saved_tensors_hooks(lambda t: t.detach(), lambda t: t):
        y = x.sin()
    x.mul_(2)
    return fails(y.sum().backward, "modified")
