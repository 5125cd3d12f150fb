"""Version counters, and writes to tensors and through their views."""

import operator

from tests.autograd.scenario import fails, function, gives, leaf, name


def two_orders(torch, loss, x):
    (first,) = torch.autograd.grad(loss, x, create_graph=True)
    return first, torch.autograd.grad((first * first).sum(), x)[0]


@gives([5, [5, 5, 5, 0, 0, 0, 5]])
def who_shares_a_version(torch):
    x = torch.ones(2, 2)
    others = x[0], x.t(), x.detach(), x.data, x.clone(), x[[0]], x.view(4)[1:]
    x.add_(1)
    x[0] = 3
    x[[1]] = 3
    others[0].zero_()
    x.data.mul_(2)
    x.copy_(others[4])
    return x._version, [each._version for each in others]


@gives([True, True, True, False, False, True, False, True])
def bases(torch):
    x = torch.ones(2, 2)
    results = x[0], x.t()[0], x.reshape(4), x.t().reshape(4), x.detach(), x.unbind()[0], x.contiguous(), x[...]
    return [each._base is x for each in results]


@gives(["RuntimeError", "RuntimeError", "RuntimeError", "ok", "RuntimeError", "RuntimeError"])
def a_changed_saved_tensor_is_an_error(torch):
    def after(write):
        y = leaf(torch) * 1
        z = y.sin()
        write(y)
        return fails(z.sum().backward, "modified", "inplace")

    writes = (lambda y: y.add_(1), lambda y: y[0].zero_(), lambda y: y.detach().zero_(), lambda y: y.data.zero_())
    output = leaf(torch).exp().add_(1)
    return *map(after, writes), after(torch.autograd.graph.increment_version), fails(output.sum().backward, "Exp")


@gives([4, 5])
def a_write_to_what_was_not_saved_is_fine(torch):
    x, constant = leaf(torch), torch.tensor([3.0, 4.0])
    y = x * 1
    z = y * constant + y
    y.zero_()
    z.sum().backward()
    return x.grad


@gives([True, 5, [11, 33], [38.5, 110]])
def augmented_assignment(torch):
    x, w = leaf(torch), leaf(torch, 3, 4)
    y = same = x * 1
    y += w
    y *= w
    y -= x
    y /= 2
    y **= 2
    y.sum().backward()
    return y is same, y._version, x.grad, w.grad


@gives([[10, 8, 0, 21], [[3]], [[0, 228, 0, 336], [0, 110352, 0, 142464]]])
def item_assignment(torch):
    x, w = leaf(torch, 1, 2, 3, 4), leaf(torch, 5)
    y = x * x
    y[0] = w[0] * x[1]
    y[1:3] *= 2
    y[torch.tensor([False, False, True, False])] = 0
    y[[3]] += w
    return y, torch.autograd.grad(y.sum(), w, retain_graph=True), two_orders(torch, (y * y).sum(), x)


@gives([[0, 0], [20], False])
def copying_broadcasts_and_converts(torch):
    x, source = leaf(torch), leaf(torch, 5, dtype=torch.float64)
    y = (x * 1).copy_(source)
    (y * y).sum().backward()
    return x.grad, source.grad, torch.zeros(2, dtype=torch.int64).copy_(x).requires_grad


@gives([[[13, 137, 13, 66], [2726, 26898, 104, 19922]], "AsStridedBackward0"])
def a_write_through_a_view_reaches_every_alias(torch):
    x = leaf(torch, 1, 2, 3, 4)
    base = (x * 1).view(2, 2).clone()
    row, column, wide = base[0], base.t()[1], base[1].expand(2, 2)
    column.mul_(x[:2])
    return two_orders(torch, (row * row).sum() + base.sum() + (wide * wide).sum(), x), name(row.grad_fn)


@gives([True, False, True, False, [2, 0]])
def a_constant_base_gains_a_history(torch):
    x, base = leaf(torch), torch.zeros(2, 2)
    other = base[:, 0]
    base[1].add_(x)
    (other * other).sum().backward()
    return base.requires_grad, base.is_leaf, other.requires_grad, other.is_leaf, x.grad


@gives([[[0, 2, 4], [0, 8, 16]], "RuntimeError"])
def an_op_that_saves_its_output_through_a_view(torch):
    x = leaf(torch, -1, 1, 2)
    base = x * 1
    base[:2].relu_()
    first = two_orders(torch, (base * base).sum(), x)
    base = x * 1
    base[:2].exp_()
    base[2:].add_(1)
    return first, fails(base.sum().backward, "modified")


@gives(
    [
        ["RuntimeError", "RuntimeError", "RuntimeError", "RuntimeError", "RuntimeError", "RuntimeError"],
        ["ok", "ok", "ok", "ok"],
        [1, 1],
        True,
        4,
    ]
)
def leaves_refuse_writes(torch):
    x = leaf(torch)
    writes = (x.zero_, lambda: x.add_(1), lambda: x[:1].add_(1), lambda: operator.setitem(x, 0, 1))
    refusals = [fails(write, "leaf") for write in (*writes, lambda: operator.setitem(x, [0], 1), lambda: x.copy_(x))]
    with torch.no_grad():
        allowed = [fails(write) for write in writes]
    return refusals, allowed, x, x.is_leaf, x._version


@gives([[6, 0], "AsStridedBackward0"])
def a_view_of_a_leaf_follows_an_optimizer_step(torch):
    x = leaf(torch)
    part = x[:1]
    with torch.no_grad():
        x.mul_(3)
    (part * part).sum().backward()
    return x.grad, name(part.grad_fn)


@gives(
    [
        [
            ["RuntimeError", "RuntimeError", "RuntimeError", "ok"],
            ["RuntimeError", "RuntimeError", "RuntimeError", "ok"],
            ["RuntimeError", "RuntimeError", "RuntimeError", "ok"],
            ["RuntimeError", "RuntimeError", "RuntimeError", "ok"],
        ],
        "ok",
        "RuntimeError",
    ]
)
def several_views_of_one_op_refuse_writes(torch):
    found = []
    for cut in (lambda y: y.unbind(), lambda y: y.split(1), lambda y: y.chunk(2), list):
        base = leaf(torch) * 1
        part = cut(base)[0]
        found.append([fails(lambda p=part: p.mul_(2), "view"), fails(lambda p=part: p.view(1).mul_(2), "view")])
        base.mul_(2)
        found[-1] += [fails(lambda p=part: p * 2, "view", "modified"), fails(lambda p=part: repr(p))]
    constant = torch.ones(2).unbind()[0]
    return found, fails(lambda: constant.mul_(2)), fails(lambda: constant.mul_(leaf(torch)[0]), "view")


@gives(["RuntimeError", [6, 6]])
def expanded_views_refuse_writes(torch):
    x = leaf(torch)
    wide = (x * 1).expand(3, 2)
    refusal = fails(lambda: wide.mul_(2), "memory location")
    wide[0].mul_(2)
    wide.sum().backward()
    return refusal, x.grad


@gives(["ok", [0, 0], "ok", [4, 4]])
def filling_an_expanded_view(torch):
    base = torch.ones(2)
    return fails(base.expand(3, 2).zero_), base.tolist(), fails(lambda: base.expand(3, 2).fill_(4)), base


@gives(
    [
        [[True, None, True], ["RuntimeError", "RuntimeError"], "RuntimeError", False],
        [[True, None, True], ["RuntimeError", "RuntimeError"], "RuntimeError", True],
    ]
)
def views_made_without_recording(torch):
    found = []
    for mode in (torch.no_grad, torch.inference_mode):
        base = leaf(torch) * 1
        with mode():
            part, constant = base[:1], torch.ones(2).clone()
        flags = part.requires_grad, part.grad_fn, (part * 2).requires_grad
        refusal = fails(lambda p=part: p.mul_(2), "view"), fails(lambda p=part: p[:].mul_(2), "view")
        base.mul_(2)
        found.append((flags, refusal, fails(lambda p=part: p * 2, "view"), constant.is_inference()))
    return found


@gives([None, [1], True, None])
def no_gradient_crosses_a_view_made_under_no_grad(torch):
    x, w = leaf(torch), leaf(torch, 5)
    with torch.no_grad():
        part = x[:1]
    (part * w).sum().backward()
    return x.grad, w.grad, part.is_leaf, part.grad


@gives([[6, 4], True, False, "RuntimeError"])
def a_view_that_is_made_a_leaf(torch):
    base = torch.ones(3)
    part = base[:2].requires_grad_()
    (part[:1] * 2).sum().backward()
    base.mul_(2)
    (part * part).sum().backward()
    return part.grad, part.is_leaf, base.requires_grad, fails(lambda: part.mul_(2), "leaf")


@gives([True, None, None])
def a_view_whose_base_is_made_a_leaf_later(torch):
    base = torch.ones(2)
    part = base[:1]
    base.requires_grad_()
    (part * 2).sum().backward()
    return part.requires_grad, part.grad_fn, base.grad


@gives([False, None, [6, 6], "RuntimeError", "SliceBackward0"])
def detaching(torch):
    x = leaf(torch)
    y = x * 2
    z, part = y * 3, y[:1]
    y.detach_()
    z.sum().backward()
    return y.requires_grad, y.grad_fn, x.grad, fails(part.detach_, "view"), name(part.grad_fn)


@gives([[3, 6], [2, 2], None, "AddBackward0"])
def a_write_to_a_detached_tensor_leaves_the_history(torch):
    x, w = leaf(torch), leaf(torch)
    y = x * 2
    detached = y.detach()
    detached.add_(w)
    y.sum().backward()
    return y, x.grad, w.grad, name(detached.grad_fn)


@gives(["RuntimeError", "RuntimeError", "RuntimeError", 0, "MulBackward0"])
def writes_that_do_not_fit(torch):
    y = leaf(torch) * 1
    return (
        fails(lambda: y.add_(torch.ones(2, 2)), "shape"),
        fails(lambda: torch.ones(2, dtype=torch.int64).add_(y), "cast"),
        fails(lambda: y.copy_(torch.ones(3))),
        y._version,
        name(y.grad_fn),
    )


@gives([2, 6])
def views_with_no_elements_and_no_dimensions(torch):
    x = leaf(torch)
    y = x * 1
    y[:0].mul_(5)
    y[1].mul_(3)
    scalar = y.sum()
    scalar.view(1).mul_(2)
    scalar.backward()
    return x.grad


@gives([[2, 4], [4, 16]], pytorch="RuntimeError")
def a_tensor_times_itself_in_place(torch):
    x, found = leaf(torch), []
    y = x * 1
    y.mul_(y)
    outcome = fails(lambda: found.extend([torch.autograd.grad(y.sum(), x)[0], y * 4]))
    return found or outcome


@gives([[0, 1], [0, 2]], pytorch=[[0, 0], [0, 3]])
def a_function_writes_to_a_view_that_is_not_its_first_input(torch):
    def forward(ctx, other, target):
        ctx.mark_dirty(target.add_(other))
        return target

    x, w = leaf(torch), leaf(torch)
    base = w * 1
    function(torch, forward, lambda ctx, g: (g * 1, g * 2)).apply(x[1:], base[1:])
    return torch.autograd.grad(base[1], (x, w), materialize_grads=True)


@gives([[1, 1, 2], "ok"], pytorch=[[1, 2, 3], "RuntimeError"])
def copying_between_overlapping_views(torch):
    y = leaf(torch, 1, 2, 3) * 1
    outcome = fails(lambda: y[1:].copy_(y[:2]))
    return y, outcome


@gives([[[22, 52, 28, 8, 16, 17], [2744, 5152, 3536, 32, 98, 100]], [[4, 5, 0, 0, 0, 0], [26, 28, 0, 0, 0, 0]]])
def a_base_that_is_not_in_row_major_order(torch):
    x = leaf(torch, 1, 2, 3, 4, 5, 6)
    found = []
    for base in (x.view(2, 3).t().clone(), torch.ones(3, 4)[:, ::2].detach()):
        base[1:, 0].mul_(x[:2])
        found.append(two_orders(torch, (base * base).sum() + (base[1] * base[2]).sum(), x))
    return found
