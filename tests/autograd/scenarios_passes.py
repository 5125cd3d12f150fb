"""Running a pass: roots, given gradients, inputs, edges and the engine's checks."""

from tests.autograd.scenario import dtype_name, fails, function, gives, leaf, name, noting, on_backward


@gives([12, 15])
def several_roots_and_a_repeated_one(torch):
    x = leaf(torch)
    y = x * 3
    torch.autograd.backward([y, y, (y * x).sum()], [torch.ones(2), torch.tensor([1.0, 0.0]), None])
    return x.grad


@gives([[6, 8], [3, 4], [[3, 4]]])
def a_leaf_is_a_root(torch):
    x, given = leaf(torch), torch.tensor([3.0, 4.0])
    x.backward(given)
    x.backward(given)
    return x.grad, given, torch.autograd.grad(x, x, given)


@gives(
    [
        "RuntimeError",
        "RuntimeError",
        "RuntimeError",
        "TypeError",
        "RuntimeError",
        "RuntimeError",
        "RuntimeError",
        "RuntimeError",
        "RuntimeError",
        "RuntimeError",
        "RuntimeError",
        "RuntimeError",
    ]
)
def bad_roots_and_gradients(torch):
    y, grad = leaf(torch) * 2, torch.autograd.grad
    return (
        fails(y.backward, "scalar"),
        fails(lambda: y.backward(torch.ones(3)), "shape"),
        fails(lambda: y.backward(torch.tensor(1.0)), "shape"),
        fails(lambda: y.backward(1.0)),
        fails(lambda: torch.ones(1).backward(), "does not require grad"),
        fails(lambda: torch.autograd.backward([y, y], [torch.ones(2)])),
        fails(lambda: grad(y.sum(), torch.ones(2)), "require grad"),
        fails(lambda: y.sum().backward(inputs=[]), "empty"),
        fails(lambda: grad(y.sum(), [])),
        fails(lambda: grad(y.sum(), [1.0])),
        fails(lambda: y.sum().backward(inputs=[torch.ones(2)])),
        fails(lambda: (torch.zeros(0, requires_grad=True) * 2).backward(), "scalar"),
    )


@gives(["ok", "ok", [4, 4]])
def no_roots_and_wrapped_gradients(torch):
    x = leaf(torch)
    (x * 2).backward([torch.ones(2)])
    (x * 2).backward((torch.ones(2),))
    return fails(lambda: torch.autograd.backward([])), fails(lambda: torch.autograd.backward([], [])), x.grad


@gives([[4, 4], "float32"])
def a_given_gradient_is_cast(torch):
    x = leaf(torch)
    (x * 2).backward(torch.ones(2, dtype=torch.float64))
    (x * 2).backward(torch.ones(2, dtype=torch.int64))
    return x.grad, dtype_name(x.grad)


@gives([["RuntimeError", "ok", "RuntimeError", "RuntimeError"], [9, 12]])
def running_twice(torch):
    x = leaf(torch)
    squared, shifted, scaled, picked = (x * x).sum(), (x + 1).sum(), (x * 2).sum(), x[[0]].sum()
    squared.backward(retain_graph=True)
    for root in (squared, shifted, scaled, picked):
        root.backward()
    return [fails(root.backward, "retain_graph") for root in (squared, shifted, scaled, picked)], x.grad


@gives([0.47, 2.69, 9.59, 9.86])
def fourth_order(torch):
    x = leaf(torch, 0.5)
    value, found = (x**3 * x.sin()).sum(), []
    for _ in range(4):
        (value,) = torch.autograd.grad(value, x, create_graph=True)
        found.append(round(value.item(), 2))
    return found


@gives([[False, [3, 12], [6, 24], True], [6, 12]])
def create_graph_into_grad(torch):
    x = leaf(torch)
    (x**3).sum().backward()
    first = x.grad
    (x**3).sum().backward(create_graph=True)
    second = x.grad
    found = first is second, first.tolist(), second.tolist(), second.requires_grad
    x.grad = None
    second.sum().backward()
    return found, x.grad


@gives([False, False, [[6, 8], [2, 4]]])
def create_graph_follows_the_given_gradient(torch):
    x, v = leaf(torch), leaf(torch, 3, 4)
    (plain,) = torch.autograd.grad(x * 2, x, v)
    (recorded,) = torch.autograd.grad(x * x, x, v, create_graph=True)
    (constant,) = torch.autograd.grad((x + 1).sum(), x, create_graph=True)
    return plain.requires_grad, constant.requires_grad, torch.autograd.grad(recorded.sum(), (x, v))


@gives([[3, 12], True])
def create_graph_under_no_grad(torch):
    x = leaf(torch)
    y = (x**3).sum()
    with torch.no_grad():
        (found,) = torch.autograd.grad(y, x, create_graph=True)
    return found, found.requires_grad


@gives([True, [4, 4], [4], 1])
def grad_keeps_its_identity(torch):
    x = leaf(torch)
    (x * 2).sum().backward()
    first, part = x.grad, x.grad[:1]
    (x * 2).sum().backward()
    return first is x.grad, first, part, first._version


@gives([[4, 4], [4, 4]], pytorch=[[6, 6], [6, 6]])
def two_grads_share_no_memory(torch):
    a, b = leaf(torch), leaf(torch)
    for _ in range(2):
        ((a.view(2, 1) + b.view(2, 1)) * 2).sum().backward()
    return a.grad, b.grad


@gives([[None, None, [6, 16], True], [18, 64], [6, 32], [18, 48]])
def inputs_choose_leaves_and_non_leaves(torch):
    x, w = leaf(torch), leaf(torch, 3, 4)
    y = x * w
    loss = (y * y).sum()
    loss.backward(inputs=[y], retain_graph=True)
    first = x.grad, w.grad, y.grad.tolist(), y.retains_grad
    loss.backward(inputs=w, retain_graph=True)
    loss.backward(inputs=(each for each in (x, x)))
    return first, x.grad, w.grad, y.grad


@gives([None, None])
def inputs_that_are_not_reached(torch):
    x, other = leaf(torch), leaf(torch)
    (x * 2).sum().backward(inputs=[other])
    return x.grad, other.grad


@gives([None, [4, 8]])
def grad_leaves_retained_gradients(torch):
    x = leaf(torch)
    y = x * 2
    y.retain_grad()
    torch.autograd.grad((y * y).sum(), x)
    return x.grad, y.grad


@gives(["RuntimeError", [[2, 4], None], [[2, 4], [0, 0, 0]], [False, True], "ValueError"])
def unused_inputs(torch):
    x, unused = leaf(torch), leaf(torch, 1, 2, 3)

    def grad(**options):
        return torch.autograd.grad((x * x).sum(), (x, unused), **options)

    return (
        fails(grad, "allow_unused"),
        grad(allow_unused=True),
        grad(materialize_grads=True),
        [grad(materialize_grads=True, create_graph=each)[1].requires_grad for each in (False, True)],
        fails(lambda: grad(materialize_grads=True, allow_unused=False), "allow_unused"),
    )


@gives([None, "RuntimeError"])
def a_none_gradient_counts_as_unused(torch):
    x = leaf(torch)
    y = on_backward(torch, lambda grad: None, x * 2).sum()
    y.backward(retain_graph=True)
    return x.grad, fails(lambda: torch.autograd.grad(y, x, retain_graph=True), "allow_unused")


@gives([2, None])
def an_unused_output_as_an_input(torch):
    a, b = leaf(torch).unbind()
    return torch.autograd.grad(a * 2, (a, b), allow_unused=True)


@gives([[2, 4], [[2, 4], None]])
def grad_by_position(torch):
    x, unused = leaf(torch), leaf(torch)
    y = (x * x).sum()
    torch.autograd.backward(y, None, True, False)
    return x.grad, torch.autograd.grad(y, [x, unused], None, None, False, allow_unused=True)


@gives(["RuntimeError", [[[2, 0], [0, 4], [2, 4]]], "RuntimeError"])
def batched_gradients(torch):
    x, rows = leaf(torch), torch.tensor([[1.0, 0.0], [0.0, 1.0], [1.0, 1.0]])
    y = x * x
    return (
        fails(lambda: torch.autograd.grad(y, x, torch.ones(3, 3), is_grads_batched=True), "shape"),
        torch.autograd.grad(y, x, rows, is_grads_batched=True),
        fails(y.sum().backward, "retain_graph"),
    )


@gives([["w"], [2, 2]])
def only_what_leads_to_an_input_runs(torch):
    x, w, log = leaf(torch), leaf(torch), []
    y = on_backward(torch, noting(log, "x"), x) + on_backward(torch, lambda g: log.append("w") or g, w)
    below = w * 2
    torch.autograd.grad(y.sum(), w, retain_graph=True)
    torch.autograd.grad((below * below).sum(), below)
    below.sum().backward()
    return log, w.grad


@gives(["c", "b", "a"])
def newest_node_runs_first(torch):
    x, log = leaf(torch), []
    parts = [on_backward(torch, lambda g, label=label: log.append(label) or g, x) for label in "abc"]
    (parts[1] + parts[2] + parts[0]).sum().backward()
    return log


@gives(
    [
        [[36, 72], [12, 24], [72, 144]],
        [[2, 2]],
        [[72, 144]],
        "RuntimeError",
        "RuntimeError",
        "RuntimeError",
        "AccumulateGrad",
    ]
)
def edges_as_roots_and_inputs(torch):
    graph, x = torch.autograd.graph, leaf(torch)
    y = x * 2
    before = graph.get_gradient_edge(y)
    y.mul_(3)
    loss = (y * y).sum()
    edges = [before, graph.GradientEdge(y.grad_fn, 0), graph.get_gradient_edge(x)]
    return (
        torch.autograd.grad(loss, edges, retain_graph=True),
        torch.autograd.grad(before, x, torch.ones(2), retain_graph=True),
        torch.autograd.grad(graph.get_gradient_edge(loss), x, retain_graph=True),
        fails(lambda: torch.autograd.grad(before, x), "scalar"),
        fails(lambda: torch.autograd.grad(before, x, torch.ones(3)), "shape"),
        fails(lambda: graph.get_gradient_edge(torch.ones(1))),
        name(edges[2].node),
    )


@gives([[1, 3], None, 1])
def edges_in_backward(torch):
    graph, x, w = torch.autograd.graph, leaf(torch), leaf(torch)
    a, b = (x * w).unbind()
    torch.autograd.backward(graph.get_gradient_edge(b), inputs=graph.get_gradient_edge(x), retain_graph=True)
    (a * 5).backward(inputs=[graph.GradientEdge(a.grad_fn, 0)], retain_graph=True)
    torch.autograd.backward([graph.get_gradient_edge(x)], [torch.ones(2)])
    return x.grad, w.grad, graph.get_gradient_edge(b).output_nr


@gives([[7, 7]])
def an_edge_keeps_a_functions_graph_alive(torch):
    x = leaf(torch)
    edge = torch.autograd.graph.get_gradient_edge(on_backward(torch, lambda g: g * 7, x))
    return torch.autograd.grad(edge, x, torch.ones(2))


@gives(
    [
        ["RuntimeError", None],
        ["RuntimeError", None],
        ["ok", [3, 3]],
        ["ok", [1, 1]],
        ["ok", [1, 1]],
        ["RuntimeError", None],
        ["ok", [1, 1]],
        ["RuntimeError", None],
        "RuntimeError",
        "RuntimeError",
    ]
)
def the_engine_checks_gradients(torch):
    def returning(value):
        x = leaf(torch)
        return fails(on_backward(torch, lambda grad: value, x).sum().backward, "CustomBackward"), x.grad

    return (
        returning(torch.ones(3)),
        returning(torch.ones(())),
        returning(torch.ones(3, 2)),
        returning(torch.ones(2, dtype=torch.float64)),
        returning(torch.ones(2, dtype=torch.int64)),
        returning((torch.ones(2), torch.ones(2))),
        returning((torch.ones(2), None, None)),
        returning(()),
        fails(on_backward(torch, lambda grad: 1.0, leaf(torch)).sum().backward),
        fails(on_backward(torch, lambda grad: [grad], leaf(torch)).sum().backward),
    )


@gives([[6, 8], [6, 8]])
def a_nested_pass(torch):
    x, inner = leaf(torch), leaf(torch, 3, 4)

    def nested(grad):
        with torch.enable_grad():
            (inner * inner).sum().backward()
        return grad * inner.grad

    on_backward(torch, nested, x).sum().backward()
    return x.grad, inner.grad


@gives([False, False, True, True])
def modes_inside_backward(torch):
    log = []
    for create_graph in (False, True):
        y = on_backward(torch, lambda g: log.append(torch.is_grad_enabled()) or g, leaf(torch))
        y.register_hook(lambda g: log.append(torch.is_grad_enabled()))
        y.sum().backward(create_graph=create_graph)
    return log


@gives([[1, 2], None])
def a_leaf_frozen_after_forward(torch):
    x, w = leaf(torch), leaf(torch)
    y = (x * w).sum()
    w.requires_grad_(False)
    y.backward()
    return x.grad, w.grad


@gives([2, 2])
def a_leaf_that_died(torch):
    y = (leaf(torch) * 2).sum()
    y.backward()
    return y.grad_fn.next_functions[0][0].next_functions[0][0].variable.grad


@gives(
    [
        "RuntimeError",
        "ok",
        "RuntimeError",
        "RuntimeError",
        "TypeError",
        "RuntimeError",
        "AttributeError",
        "AttributeError",
    ]
)
def requires_grad_rules(torch):
    x = leaf(torch)
    return (
        fails(lambda: (x * 2).requires_grad_(False), "leaf"),
        fails(lambda: (x * 2).requires_grad_(True)),
        fails(lambda: setattr(x * 2, "requires_grad", True), "leaf"),
        fails(lambda: setattr(x, "requires_grad", 1)),
        fails(lambda: x.requires_grad_(1)),
        fails(lambda: torch.tensor([1]).requires_grad_(), "floating point"),
        fails(lambda: setattr(x, "grad_fn", None)),
        fails(lambda: setattr(x, "is_leaf", False)),
    )


@gives([["RuntimeError", "RuntimeError", "RuntimeError", "TypeError"], [3, 3], None])
def assigning_grad(torch):
    x = leaf(torch)
    bad = (torch.ones(3), torch.ones(2, dtype=torch.float64), x, 1.0)
    refusals = [fails(lambda value=value: setattr(x, "grad", value)) for value in bad]
    x.grad = mine = torch.ones(2)
    (x * 2).sum().backward()
    del x.grad
    return refusals, mine, x.grad


@gives([[2, 2], [1, 1], [1, 1]])
def writing_to_a_gradient_in_backward_changes_no_other(torch):
    x, b = leaf(torch), leaf(torch)
    total = on_backward(torch, lambda grad: grad.mul_(2), x) + b
    total.retain_grad()
    (total * 1).sum().backward()
    return x.grad, b.grad, total.grad


@gives([[[2, 2], "second"], True, "RuntimeError"])
def variables_and_callbacks(torch):
    variable, log = torch.autograd.Variable, []
    x = variable(torch.ones(2), requires_grad=True)

    def first():
        log.append(x.grad)
        variable._execution_engine.queue_callback(lambda: log.append("second"))

    x.register_hook(lambda g: variable._execution_engine.queue_callback(first))
    (x * 2).sum().backward()
    return log, isinstance(x * 2, variable), fails(lambda: variable._execution_engine.queue_callback(first))


@gives("RuntimeError", pytorch="ok")
def surplus_gradients(torch):
    return fails(lambda: torch.autograd.backward([leaf(torch) * 2], [torch.ones(2), torch.ones(2)]))


@gives([True, True, False], pytorch=[True, True, True])
def needs_input_grad_is_per_pass(torch):
    log = []
    custom = function(torch, lambda ctx, a, b: a + b, lambda ctx, g: log.append(ctx.needs_input_grad) or (g, g))
    x, w = leaf(torch), leaf(torch)
    y = custom.apply(x, w).sum()
    y.backward(retain_graph=True)
    torch.autograd.grad(y, x)
    return log[0][1], *log[1]


@gives(["ValueError", None], pytorch=["ValueError", [1, 1]])
def a_failed_pass_changes_no_grad(torch):
    x, w = leaf(torch), leaf(torch)
    return fails((on_backward(torch, lambda grad: int("no"), x) + w).sum().backward), w.grad


@gives([[0, 0], [1, 1], [2, 2], [3, 3], [4, 4], [5, 5], [6, 6], [7, 7]])
def a_buffer_that_user_code_returns_again(torch):
    buffer, leaves = torch.zeros(2), [leaf(torch) for _ in range(8)]

    def through_hook(register, hook):
        def build(x):
            y = x + 0
            register(y)(hook)
            return y

        return build

    builders = [
        lambda x: on_backward(torch, buffer.copy_, x),
        through_hook(lambda y: y.register_hook, buffer.copy_),
        through_hook(lambda y: y.grad_fn.register_prehook, lambda grads: (buffer.copy_(grads[0]),)),
        through_hook(lambda y: y.grad_fn.register_hook, lambda grads, _: (buffer.copy_(grads[0]), None)),
    ]
    sum((build(x) * scale).sum() for scale, (build, x) in enumerate(zip(builders * 2, leaves))).backward()
    return [x.grad for x in leaves]


@gives(True)
def a_fresh_gradient_is_not_copied(torch):
    x, addresses = leaf(torch), []
    on_backward(torch, lambda g: addresses.append((fresh := g * 2).data_ptr()) or fresh, x).sum().backward()
    return addresses == [x.grad.data_ptr()]
