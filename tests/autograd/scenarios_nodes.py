"""Looking at nodes, and calling them by hand."""

from tests.autograd.scenario import fails, function, gives, leaf, name


def node_classes(torch):
    return torch._C._functions if torch.__name__ == "torch" else torch.autograd.functions


def edges(node):
    return [(name(each), index) for each, index in node.next_functions]


@gives(
    [
        "AddBackward0",
        "MulBackward0",
        "SubBackward0",
        "DivBackward0",
        "NegBackward0",
        "ExpBackward0",
        "SumBackward0",
        "SumBackward1",
        "MeanBackward0",
        "CloneBackward0",
        "SelectBackward0",
        "SliceBackward0",
        "ViewBackward0",
        "TBackward0",
        "PowBackward0",
        "ToCopyBackward0",
        "ReluBackward0",
        "IndexBackward0",
        "ExpandBackward0",
    ]
)
def familiar_names(torch):
    x = leaf(torch)
    m = x.view(1, 2)
    results = (x + 1, x * x, x - x, x / x, -x, x.exp(), x.sum(), x.sum(0), x.mean(), x.clone(), x[0], x[:1], m, m.t())
    return [each.grad_fn.name() for each in (*results, x**2, x.double(), x.relu(), x[[0]], x.expand(2, 2))]


@gives(
    [
        [["AccumulateGrad", 0], [None, 0]],
        [[None, 0], ["AccumulateGrad", 0]],
        [["AccumulateGrad", 0], [None, 0]],
        [["UnbindBackward0", 1], ["UnbindBackward0", 0]],
        [[None, 0], ["AccumulateGrad", 0]],
        [True, True, []],
        [True, 1],
    ]
)
def next_functions(torch):
    x, constant = leaf(torch), torch.ones(2)
    a, b = x.unbind()
    accumulators = [each for each, _ in (x + x).grad_fn.next_functions]
    return (
        edges((x * constant).grad_fn),
        edges((constant * x).grad_fn),
        edges((x + 1).grad_fn),
        edges((b * a).grad_fn),
        edges(torch.cat([constant, x]).grad_fn),
        (accumulators[0] is accumulators[1], accumulators[0].variable is x, accumulators[0].next_functions),
        (a.grad_fn is b.grad_fn, b.output_nr),
    )


@gives(["CustomBackward", [[None, 0], ["AccumulateGrad", 0]], True])
def next_functions_of_a_function_skip_other_arguments(torch):
    custom = function(torch, lambda ctx, n, a, b: a * b)
    node = custom.apply(3, torch.ones(2), leaf(torch)).grad_fn
    return node.name(), edges(node), isinstance(node, torch.autograd.graph.Node)


@gives(
    [
        ["CopyBackwards", [["MulBackward0", 0], ["AccumulateGrad", 0]], True],
        ["CopySlices", [["MulBackward0", 0], ["AccumulateGrad", 0]], True],
        ["AsStridedBackward0", [["CopySlices", 0]]],
        [["MulBackward0", 0], ["AccumulateGrad", 0]],
        [[None, 0], ["AccumulateGrad", 0]],
    ]
)
def nodes_of_writes(torch):
    x, w = leaf(torch), leaf(torch, 5)
    copied, scaled, assigned, fresh = x * 1, x * 1, x * 1, torch.zeros(2)
    copied.copy_(x)
    part = scaled[:1].mul_(w)
    assigned[:1] = w
    fresh[:1] = w
    classes = node_classes(torch)
    return (
        (name(copied.grad_fn), edges(copied.grad_fn), isinstance(copied.grad_fn, classes.CopyBackwards)),
        (name(scaled.grad_fn), edges(scaled.grad_fn), isinstance(scaled.grad_fn, classes.CopySlices)),
        (name(part.grad_fn), edges(part.grad_fn)),
        edges(assigned.grad_fn),
        edges(fresh.grad_fn),
    )


@gives([{"note": 1}, True, {}, True])
def metadata_and_identity(torch):
    y = leaf(torch) * 2
    y.grad_fn.metadata["note"] = 1
    z = y.sum()
    del y
    node = z.grad_fn.next_functions[0][0]
    return node.metadata, node is z.grad_fn.next_functions[0][0], z.grad_fn.metadata, node.requires_grad


@gives([[[2, 4], "MulBackward0", True], [[2.7183, 7.3891], True], None, True, 3, [2], [False, False], [False, False]])
def saved_values(torch):
    x, w = leaf(torch), leaf(torch, 3, 4)
    inner = x * 2
    product, power = inner * w, x.exp()
    return (
        (product.grad_fn._saved_self, name(product.grad_fn._saved_self.grad_fn), product.grad_fn._saved_other is w),
        (power.grad_fn._saved_result, power.grad_fn._saved_result.grad_fn is power.grad_fn),
        (x * torch.ones(2)).grad_fn._saved_self,
        x.sin().grad_fn._saved_self is x,
        (x**3).grad_fn._saved_exponent,
        x.sum().grad_fn._saved_self_sym_sizes,
        [hasattr(power.grad_fn, each) for each in ("_saved_self", "_saved_other")],
        [hasattr(product.grad_fn, "_saved_result"), hasattr((x + w).grad_fn, "_saved_self")],
    )


@gives(["RuntimeError", "RuntimeError", "AttributeError"])
def saved_values_that_are_gone(torch):
    freed, written = leaf(torch).exp(), leaf(torch).exp()
    freed.sum().backward()
    node = written.grad_fn
    written.add_(1)
    return (
        fails(lambda: freed.grad_fn._saved_result, "retain_graph"),
        fails(lambda: node._saved_result, "modified"),
        fails(lambda: setattr(node, "_saved_result", written)),
    )


@gives(
    [
        [[[3, 4], [1, 2]], True, False, [None, None]],
        [[1, 1], None],
        [0.5403, -0.4161],
        [5, 0],
        ["TypeError", "TypeError", "TypeError"],
        [[], [1, 1], [], "TypeError"],
    ]
)
def calling_by_hand(torch):
    x, w, ones = leaf(torch), leaf(torch, 3, 4), torch.ones(2)
    node = (x * w).grad_fn
    accumulator = node.next_functions[0][0]
    with torch.no_grad():
        unrecorded = node(ones)[0].requires_grad
    return (
        (node(ones), node(ones)[0].requires_grad, unrecorded, node(None)),
        (x * ones).grad_fn(ones),
        x.sin().grad_fn(ones),
        x.unbind()[0].grad_fn(torch.tensor(5.0), None),
        (fails(node), fails(lambda: node(ones, ones)), fails(lambda: node(1.0))),
        (accumulator(ones), x.grad, accumulator(None), fails(accumulator)),
    )


@gives([[2, 4], [[1, 2]]])
def calling_a_functions_node_by_hand(torch):
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x

    y = function(torch, forward, lambda ctx, grad: grad * 2 * ctx.saved_tensors[0]).apply(leaf(torch))
    return y.grad_fn.apply(torch.ones(2)), y.grad_fn.saved_tensors


@gives(
    [
        ["RuntimeError", "RuntimeError", "RuntimeError", "RuntimeError"],
        ["RuntimeError", "RuntimeError"],
        ["RuntimeError", "RuntimeError", "RuntimeError", "RuntimeError", "ok"],
        ["RuntimeError", "ok"],
    ]
)
def only_two_can_be_constructed(torch):
    classes = node_classes(torch)
    return (
        [fails(getattr(classes, each)) for each in ("AccumulateGrad", "Error", "CopySlices", "CopyBackwards")],
        [fails(classes.UndefinedGradBackward), fails(classes.NotImplemented)],
        [fails(lambda args=args: classes.DelayedError(*args)) for args in ((), ("m",), (1, 1), ("m", "1"), ("m", 1))],
        [fails(lambda: classes.UndefinedGrad(1)), fails(classes.UndefinedGrad)],
    )


@gives(
    [
        [[1, 2], "Error", [["AccumulateGrad", 0]], "RuntimeError"],
        [True, True, None, "RuntimeError"],
        False,
        [[2, 4]],
        ["TypeError", "TypeError"],
        [True, []],
    ]
)
def delayed_error(torch):
    delayed, x = node_classes(torch).DelayedError, leaf(torch)
    y = delayed("not yet", 1)(x)
    a, b, c = delayed("not yet", 3)(x, torch.ones(2), None)
    return (
        (y, name(y.grad_fn), edges(y.grad_fn), fails(y.sum().backward, "not yet")),
        (a.grad_fn is b.grad_fn, b.requires_grad, c, fails(b.sum().backward, "not yet")),
        delayed("not yet", 1)(torch.ones(2)).requires_grad,
        torch.autograd.grad((y * y).sum(), y),
        (fails(lambda: delayed("m", 2)(x)), fails(lambda: delayed("m", 1)(1.0))),
        (delayed("m", 1).name().endswith("DelayedError"), delayed("m", 1).next_functions),
    )


@gives([[2, 4], "UndefinedGradBackward", None, [None]])
def undefined_grad(torch):
    x, log = leaf(torch), []
    x.register_hook(log.append)
    y = node_classes(torch).UndefinedGrad()(x * 2)
    y.sum().backward()
    return y, name(y.grad_fn), x.grad, log


@gives(True)
def sequence_numbers_grow(torch):
    first = leaf(torch) * 2
    return first.sum().grad_fn._sequence_nr() > first.grad_fn._sequence_nr()
