"""Custom Functions: what they save, return, mark and refuse."""

from tests.autograd.scenario import dtype_name, fails, function, gives, leaf, name, noting, plain


def doubling_in_place(torch, save=False):
    def forward(ctx, x):
        ctx.mark_dirty(x.mul_(2))
        ctx.save_for_backward(*[x] * save)
        return x

    return function(torch, forward, lambda ctx, grad: grad * 2 * (ctx.saved_tensors[0] if save else 1))


@gives([[6, 12], [[6, 6]], [[True, "CustomBackward"], [True, "CustomBackward"]]])
def saved_inputs_and_outputs_reach_second_order(torch):
    def forward(ctx, x, scale):
        y = x * x * scale
        ctx.save_for_backward(x, y)
        return y

    def backward(ctx, grad):
        x, y = ctx.saved_tensors
        log.append((x is source, name(y.grad_fn)))
        return grad * 2 * y / x, None

    source, log = leaf(torch), []
    (first,) = torch.autograd.grad(function(torch, forward, backward).apply(source, 3).sum(), source, create_graph=True)
    return first, torch.autograd.grad(first.sum(), source), log


@gives(
    [
        [[True, False, False], False, True, False],
        [[True, False, False], False, True, False],
        False,
        [[True, False, False], False, True, False],
        False,
    ]
)
def inside_forward(torch):
    def forward(ctx, x, constant, number):
        log.append((ctx.needs_input_grad, torch.is_grad_enabled(), x.requires_grad, (x * 2).requires_grad))
        return x * 1

    log, custom = [], function(torch, forward)
    custom.apply(leaf(torch), torch.ones(1), 1)
    with torch.no_grad():
        log.append(custom.apply(leaf(torch), torch.ones(1), 1).requires_grad)
    with torch.inference_mode():
        log.append(custom.apply(leaf(torch), torch.ones(1), 1).requires_grad)
    return log


@gives([[[[[1, 2], 3], [[3, 6], "text"]], [[[1, 2], 5], [[5, 10], "text"]]], [8, 8]])
def setup_context_sees_defaults_and_outputs(torch):
    def setup_context(ctx, inputs, output):
        log.append((plain(inputs), plain(output)))
        ctx.scale = inputs[1]

    log, x = [], leaf(torch)
    custom = function(
        torch,
        lambda x, scale=3: (x * scale, "text"),
        lambda ctx, g, _: (g * ctx.scale, None),
        setup_context=setup_context,
    )
    (custom.apply(x)[0] + custom.apply(x, scale=5)[0]).sum().backward()
    return log, x.grad


@gives([[4, 4], "NotImplementedError", "NotImplementedError", "RuntimeError", "RuntimeError"])
def missing_and_doubled_methods(torch):
    x, forward = leaf(torch), lambda ctx, x: x * 1
    function(torch, forward, vjp=lambda ctx, g: g * 4).apply(x).sum().backward()
    return (
        x.grad,
        fails(lambda: function(torch, None).apply(x)),
        fails(function(torch, forward).apply(x).sum().backward, "backward"),
        fails(function(torch, forward, forward, vjp=forward).apply(x).sum().backward, "vjp"),
        fails(lambda: function(torch, forward)()(x)),
    )


@gives(
    [
        [[None, [[1, 1], "float32"], None, [[0, 0], "int64"], [[0, 0], "float64"], None]],
        [True, False, True, False],
        4,
        7,
    ]
)
def outputs_of_every_kind(torch):
    def backward(ctx, *grads):
        log.append([None if each is None else (each.tolist(), dtype_name(each)) for each in grads])
        return grads[1]

    log, x = [], leaf(torch)
    outputs = function(torch, lambda ctx, x: (7, x * 1, None, x.long(), x.double(), [x * 1]), backward).apply(x)
    outputs[1].sum().backward()
    flags = [each.requires_grad for each in (outputs[1], outputs[3], outputs[4], outputs[5][0])]
    return log, flags, outputs[4].output_nr, outputs[0]


@gives([[2, 2], [None, [], 3]])
def one_output_in_a_tuple_and_none_at_all(torch):
    x = leaf(torch)
    (y,) = function(torch, lambda ctx, x: (x * 2,), lambda ctx, g: (g * 2,)).apply(x)
    y.sum().backward()
    return x.grad, [function(torch, lambda ctx, x, value=value: value).apply(x) for value in (None, (), 3)]


@gives([[[None, [1, 1]]], "TypeError"])
def unmaterialized_gradients(torch):
    def forward(ctx, x):
        ctx.set_materialize_grads(False)
        return x * 1, x * 2

    log = []
    function(torch, forward, lambda ctx, *grads: log.append(grads)).apply(leaf(torch))[1].sum().backward()
    return log, fails(lambda: function(torch, lambda ctx, x: ctx.set_materialize_grads(1)).apply(leaf(torch)))


@gives([[True, False, False], [[[1, 1], [0, 0], [0, 0]]], True, False])
def non_differentiable_outputs(torch):
    def forward(ctx, x):
        y = x * 3
        ctx.mark_non_differentiable(y, x)
        return x * 2, y, x

    log, x = [], leaf(torch)
    outputs = function(torch, forward, lambda ctx, *grads: log.append(grads) or grads[0]).apply(x)
    outputs[0].sum().backward()
    return [each.requires_grad for each in outputs], log, x.requires_grad, outputs[2] is x


@gives(["ok", "RuntimeError", "RuntimeError"])
def gradients_for_arguments_that_take_none(torch):
    def returning(*grads):
        custom = function(torch, lambda ctx, x, constant, number: x * 1, lambda ctx, g: grads)
        return fails(custom.apply(leaf(torch), torch.ones(2), 1).sum().backward)

    ones = torch.ones(2)
    return returning(ones, torch.ones(5), None), returning(ones, None, ones), returning(ones, None)


@gives(["TypeError", "TypeError", [None]])
def what_may_be_saved(torch):
    def saving(*values):
        return function(torch, lambda ctx, x: ctx.save_for_backward(*values) or x * 1).apply(leaf(torch))

    return fails(lambda: saving(1)), fails(lambda: saving([torch.ones(1)])), saving(None).grad_fn.saved_tensors


@gives([["RuntimeError", "RuntimeError"], ["ok", "ok"]])
def saved_tensors_that_are_gone(torch):
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * 1

    reading = function(torch, forward, lambda ctx, g: g * ctx.saved_tensors[0])
    ignoring = function(torch, forward, lambda ctx, g: g)
    found = []
    for custom in (reading, ignoring):
        x = leaf(torch) + 0
        freed, written = custom.apply(x).sum(), custom.apply(x).sum()
        freed.backward()
        x.add_(1)
        found.append((fails(freed.backward, "retain_graph"), fails(written.backward, "modified")))
    return found


@gives([[False, True, "CustomBackward", True, [2, 2]], [False, True, False], False, "RuntimeError"])
def returning_an_input(torch):
    x, constant = leaf(torch), torch.ones(2)
    y, same = function(torch, lambda ctx, x, c: (x, c), lambda ctx, g, h: (g * 2, None)).apply(x, constant)
    y.sum().backward()
    unrecorded = function(torch, lambda ctx, c: c).apply(constant)
    return (
        (y is x, y._base is x, name(y.grad_fn), x.is_leaf, x.grad),
        (same is constant, same.requires_grad, constant.requires_grad),
        unrecorded is constant,
        fails(lambda: y.mul_(2), "view"),
    )


@gives([[5, 0], True, "RuntimeError", "RuntimeError"])
def returning_a_view(torch):
    custom = function(torch, lambda ctx, x: x[:1], lambda ctx, g: torch.cat([g * 5, g * 0]))
    x = leaf(torch)
    base = x * 1
    y = custom.apply(base)
    y.sum().backward(retain_graph=True)
    written = fails(lambda: y.mul_(2), "view", "inplace")
    base.mul_(2)
    return x.grad, y._base is base, written, fails(lambda: y * 2, "view", "modified")


@gives([True, None, "ok", "RuntimeError"])
def returning_a_view_without_recording(torch):
    custom = function(torch, lambda ctx, x: x[:1])
    with torch.no_grad():
        y = custom.apply(leaf(torch))
    free = custom.apply(torch.ones(2))
    return y.requires_grad, y.grad_fn, fails(lambda: free.mul_(2)), fails(lambda: free.mul_(leaf(torch, 1)))


@gives([[6, 6], "ok"], pytorch=[None, "RuntimeError"])
def writing_to_a_view_of_a_temporary(torch):
    x = leaf(torch)
    y = function(torch, lambda ctx, x: (x * 2).view(2), lambda ctx, g: g * 2).apply(x)
    outcome = fails(lambda: y.mul_(3).sum().backward())
    return x.grad, outcome


@gives([[8, 8], True, [[[0, 0], [4, 4]]]])
def returning_one_tensor_twice(torch):
    def forward(ctx, x):
        y = x * 2
        return y, y

    x, log = leaf(torch), []
    a, b = function(torch, forward, lambda ctx, g, h: log.append((g, h)) or 2 * (g + h)).apply(x)
    (a + b * 3).sum().backward()
    return x.grad, a is b, log


@gives([[3, 3], True])
def returning_a_tensor_from_elsewhere(torch):
    constant, x = torch.ones(2), leaf(torch)
    y = function(torch, lambda ctx, x: constant, lambda ctx, g: g * 3).apply(x)
    y.sum().backward()
    return x.grad, y is constant


@gives([2, 4])
def recording_inside_forward(torch):
    def forward(ctx, x):
        with torch.enable_grad():
            ctx.x = x.detach().requires_grad_()
            ctx.y = ctx.x * ctx.x
        return ctx.y.detach()

    x = leaf(torch)
    function(torch, forward, lambda ctx, g: torch.autograd.grad(ctx.y, ctx.x, g)).apply(x).sum().backward()
    return x.grad


@gives([15, 15])
def writing_to_an_output_with_a_history_of_its_own(torch):
    def forward(ctx, x):
        with torch.enable_grad():
            return x * 2

    x = leaf(torch)
    function(torch, forward, lambda ctx, g: g * 5).apply(x).mul_(3).sum().backward()
    return x.grad


@gives([True, "CustomBackward", 2, [4, 8], "RuntimeError"])
def dirty_inputs(torch):
    x = leaf(torch)
    y = x * 1
    stale = y.sin()
    z = doubling_in_place(torch, save=True).apply(y)
    z.sum().backward(retain_graph=True)
    return z is y, name(y.grad_fn), y._version, x.grad, fails(stale.sum().backward, "modified")


@gives([["CopySlices", [2, 18, 26], [[2, 8, 8]]], ["CopySlices", [2, 72, 156], [[2, 272, 600]]]])
def dirty_views(torch):
    found = []
    for save in (False, True):
        x = leaf(torch, 1, 2, 3)
        base = x * 1
        part = doubling_in_place(torch, save).apply(base[1:])
        (first,) = torch.autograd.grad((base * base).sum() + part.sum(), x, create_graph=True)
        found.append((name(base.grad_fn), first, torch.autograd.grad(first.sum(), x)))
    return found


@gives(
    [
        [[2, 4], True, True],
        "RuntimeError",
        "RuntimeError",
        "RuntimeError",
        "RuntimeError",
        "RuntimeError",
        "RuntimeError",
    ]
)
def dirty_refusals(torch):
    custom, x = doubling_in_place(torch), leaf(torch)
    with torch.no_grad():
        allowed = custom.apply(x).tolist(), x.is_leaf, x.requires_grad
    return (
        allowed,
        fails(lambda: custom.apply(x), "leaf"),
        fails(lambda: custom.apply(x[:1]), "leaf"),
        fails(lambda: custom.apply((x * 1).unbind()[0]), "view"),
        fails(lambda: function(torch, lambda ctx, x: ctx.mark_dirty(x) or x * 1).apply(x * 1), "dirty"),
        fails(lambda: function(torch, lambda ctx, x: ctx.mark_dirty(x) or (x, x * 1)).apply((x * 1)[:1]), "view"),
        fails(lambda: function(torch, lambda ctx, x: ctx.mark_dirty(1) or x).apply(x * 1)),
    )


@gives([[2, 4], "CustomBackward"])
def a_dirty_constant_gains_a_history(torch):
    def forward(ctx, buffer, x):
        ctx.mark_dirty(buffer.add_(x))
        return buffer, x * 2

    buffer, x = torch.zeros(2), leaf(torch)
    function(torch, forward, lambda ctx, g, h: (g, g + 2 * h)).apply(buffer, x)
    (buffer * buffer).sum().backward()
    return x.grad, name(buffer.grad_fn)


@gives(False)
def dirty_and_non_differentiable(torch):
    def forward(ctx, x):
        ctx.mark_dirty(x.mul_(2))
        ctx.mark_non_differentiable(x)
        return x

    return function(torch, forward).apply(leaf(torch) * 1).requires_grad


@gives([8, 8])
def a_dirty_tensor_returned_twice(torch):
    def forward(ctx, x):
        ctx.mark_dirty(x.mul_(2))
        return x, x

    x = leaf(torch)
    a, b = function(torch, forward, lambda ctx, g, h: 2 * (g + h)).apply(x * 1)
    (a + b * 3).sum().backward()
    return x.grad


@gives([[1, 2], [[1, 2]]])
def saved_outputs_that_are_views(torch):
    def forward(ctx, x):
        y = x.view(2, 1)
        ctx.save_for_backward(y)
        return y

    x = leaf(torch)
    y = function(torch, forward, lambda ctx, g: (g * ctx.saved_tensors[0]).view(2)).apply(x)
    (first,) = torch.autograd.grad(y.sum(), x, create_graph=True)
    return first, torch.autograd.grad(first.sum(), x)


@gives([True])
def a_saved_input_that_is_also_returned(torch):
    def backward(ctx, grad):
        log.append(ctx.saved_tensors[0] is x)
        return grad

    x, log = leaf(torch), []
    function(torch, lambda ctx, x: ctx.save_for_backward(x) or x, backward).apply(x).sum().backward()
    return log


@gives([[8, 16], "Error", "RuntimeError", False])
def once_differentiable(torch):
    custom = function(torch, lambda ctx, x: x * 2, torch.autograd.function.once_differentiable(lambda ctx, g: g * 2))
    x = leaf(torch)
    (first,) = torch.autograd.grad((custom.apply(x) ** 2).sum(), x, create_graph=True)
    (unrecorded,) = torch.autograd.grad(custom.apply(x).sum(), x)
    return first, name(first.grad_fn), fails(first.sum().backward, "once_differentiable"), unrecorded.requires_grad


@gives([True, "RuntimeError"], pytorch=[False, "ok"])
def once_differentiable_never_drops_a_second_order(torch):
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x

    backward = torch.autograd.function.once_differentiable(lambda ctx, g: g * 2 * ctx.saved_tensors[0])
    x = leaf(torch)
    (first,) = torch.autograd.grad(function(torch, forward, backward).apply(x).sum(), x, create_graph=True)
    return first.requires_grad, fails((first + x).sum().backward)


@gives([True, "kept", [["post", [[2, 2]], [[1, 1]]]], [True, True]])
def ctx_is_the_node(torch):
    def forward(ctx, x):
        ctx.shape, ctx.name_of_mine = x.shape, "kept"
        contexts.append(ctx)
        return x * 1

    contexts, log = [], []
    y = function(torch, forward, lambda ctx, g: g * 2).apply(leaf(torch))
    y.grad_fn.register_hook(noting(log, "post"))
    y.sum().backward()
    kinds = (torch.autograd.function.FunctionCtx, torch.autograd.function.BackwardCFunction)
    return y.grad_fn is contexts[0], y.grad_fn.name_of_mine, log, [isinstance(y.grad_fn, each) for each in kinds]


@gives([12, 12])
def ctx_takes_any_attribute(torch):
    def forward(ctx, x):
        ctx.name, ctx.device, ctx.dtype, ctx.needs_input_grad = "mine", 3, 4, (True,)
        return x * 1

    x = leaf(torch)
    function(torch, forward, lambda ctx, g: g * ctx.device * ctx.dtype).apply(x).sum().backward()
    return x.grad


@gives([[10, 20], "RuntimeError", "RuntimeError"])
def hooks_on_one_of_a_functions_saved_tensors(torch):
    x = leaf(torch)
    y = function(torch, lambda ctx, x: ctx.save_for_backward(x, None) or x * 1, lambda ctx, g: ctx.saved_tensors[0])
    y = y.apply(x)
    tensor, nothing = y.grad_fn._raw_saved_tensors
    tensor.register_hooks(lambda t: t.tolist(), lambda kept: torch.tensor(kept) * 10)
    refusal = fails(lambda: nothing.register_hooks(abs, abs), "None")
    y.sum().backward()
    return x.grad, refusal, fails(lambda: y.grad_fn._raw_saved_tensors)


@gives([[6, 6], "TripleBackward"])
def class_methods_and_inheritance(torch):
    class Scale(torch.autograd.Function):
        factor = 2

        @classmethod
        def forward(cls, ctx, x):
            return x * cls.factor

        @classmethod
        def backward(cls, ctx, grad):
            return grad * cls.factor

    class Triple(Scale):
        factor = 3

    x = leaf(torch)
    y = Triple.apply(Scale.apply(x))
    y.sum().backward()
    return x.grad, name(y.grad_fn)


@gives(["RuntimeError", "RuntimeError"])
def outputs_that_share_memory(torch):
    def forward(ctx, x):
        y = x * 1
        return y, y[:1]

    whole, part = function(torch, forward).apply(leaf(torch))
    written = fails(lambda: part.mul_(2), "view")
    whole.mul_(2)
    return written, fails(lambda: part * 1, "view")


@gives([[32, 32], False])
def returning_an_input_twice(torch):
    x = leaf(torch)
    a, b = function(torch, lambda ctx, p, q: (p, q), lambda ctx, g, h: (g * 2, h * 3)).apply(x, x)
    (a + b * 10).sum().backward()
    return x.grad, a is b
