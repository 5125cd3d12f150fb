"""Forward mode, derivatives of whole functions, and gradient checks."""

import functools

from tests.autograd.scenario import fails, function, gives, leaf


def in_a_level(scenario):
    @functools.wraps(scenario)
    def run(torch):
        forward_ad = torch.autograd.forward_ad

        def dual(values=(1.0, 2.0), tangent=(1.0, 10.0)):
            return forward_ad.make_dual(torch.as_tensor(values), torch.as_tensor(tangent))

        with forward_ad.dual_level():
            return scenario(torch, dual, lambda tensor: forward_ad.unpack_dual(tensor).tangent)

    return run


@gives(
    [
        [2, 40],
        [1, 10],
        [-3, -10],
        11,
        42,
        [0, 0, 1, 10],
        [10, 10],
        [1, 10],
        [1.3863, 27.7259],
        None,
        None,
        None,
        None,
        None,
    ]
)
@in_a_level
def through_ops(torch, dual, tangent):
    x, constant = dual(), torch.tensor([3.0, 4.0])
    results = x * x, x + constant, constant / x, x.sum(), x @ x, torch.cat([constant, x]), x[[1, 1]], x.double(), 2**x
    return [tangent(each) for each in (*results, x.detach(), x > 0, constant * 2, x.long(), x.data)]


@gives([[[[1, 10], [2, 40]], [10, 40], [[1, 10], [1, 10]], 10], [[0, 0], [2, 40]], [[0, 0], [2, 0]]])
@in_a_level
def through_views_and_writes(torch, dual, tangent):
    x, base = dual(), torch.zeros(2, 2)
    column = base[:, 1]
    base[0] = x
    base[1].add_(x).mul_(x)
    first = tangent(base).tolist(), tangent(column).tolist(), tangent(x.expand(2, 2)), tangent(x.unbind()[1])
    base[[0]] = 5
    second = tangent(base).tolist()
    column.zero_()
    return first, second, tangent(base)


@gives([True, [3, 6], [4, 30], [4, 30], None])
@in_a_level
def a_write_updates_the_tangent_in_place(torch, dual, tangent):
    primal, direction = torch.tensor([1.0, 2.0]), torch.tensor([1.0, 10.0])
    x = dual(primal, direction)
    same = tangent(x) is direction
    x.mul_(3)
    tangent(x[:1]).add_(1)
    return same, primal, direction, tangent(x), tangent(primal)


@gives([[[2, 20], [1]], None])
@in_a_level
def modes(torch, dual, tangent):
    x = dual()
    with torch.no_grad():
        unrecorded = tangent(x * 2), tangent(x[:1])
    with torch.inference_mode():
        inferred = x * 2
    return unrecorded, tangent(inferred)


@gives(["RuntimeError", "ValueError", "ValueError", "RuntimeError", "RuntimeError"])
@in_a_level
def refusals(torch, dual, tangent):
    return (
        fails(lambda: dual(tangent=[1.0])),
        fails(lambda: dual([1, 2])),
        fails(lambda: dual(tangent=[1, 2])),
        fails(lambda: dual(tangent=dual())),
        fails(torch.autograd.forward_ad.dual_level().__enter__, "nested"),
    )


@gives([[None, True], [6, 6], None, None, "RuntimeError"])
def tangents_end_with_their_level(torch):
    forward_ad, ones = torch.autograd.forward_ad, torch.ones(2)
    with forward_ad.dual_level():
        y = forward_ad.make_dual(ones, ones * 3) * 2
        primal, tangent = forward_ad.unpack_dual(y)
        inside = forward_ad.unpack_dual(primal).tangent, primal._base is y
    with forward_ad.dual_level():
        later = forward_ad.unpack_dual(y).tangent
    return inside, tangent, later, forward_ad.unpack_dual(y).tangent, fails(lambda: forward_ad.make_dual(ones, ones))


@gives([0, [6, 6], "RuntimeError"])
def levels_entered_by_hand(torch):
    forward_ad, ones = torch.autograd.forward_ad, torch.ones(2)
    level = forward_ad.enter_dual_level()
    found = forward_ad.unpack_dual(forward_ad.make_dual(ones, ones * 3, level=level) * 2, level=level).tangent
    forward_ad.exit_dual_level(level=level)
    return level, found, fails(forward_ad.exit_dual_level)


@gives([[8, 140], [[8, 140], [5, 16]]])
@in_a_level
def mixed_with_backward(torch, dual, tangent):
    x, direction = leaf(torch), leaf(torch, 1, 10)
    y = dual(x, direction)
    loss = (y**3).sum() + y @ y
    (first,) = torch.autograd.grad(loss, y, retain_graph=True)
    return tangent(first), torch.autograd.grad(tangent(loss), (x, direction))


@gives([[2, 40], None, [[[1, 10], [0], None]]])
@in_a_level
def a_functions_jvp(torch, dual, tangent):
    def forward(ctx, x, constant, number):
        ctx.save_for_forward(x)
        ctx.save_for_backward(constant)
        return x * x, x.long(), "text"

    def jvp(ctx, *tangents):
        log.append(tangents)
        return 2 * ctx.saved_tensors[0] * tangents[0], None, None

    log = []
    y, whole, _ = function(torch, forward, jvp=jvp).apply(dual(), torch.ones(1), 3)
    return tangent(y), tangent(whole), log


@gives([[[1, 20], [1], [1, 20]], [3], [3, 60]])
@in_a_level
def a_functions_jvp_with_views_and_writes(torch, dual, tangent):
    def doubling(ctx, x):
        ctx.mark_dirty(x.mul_(2))
        return x

    base = dual()
    function(torch, doubling, jvp=lambda ctx, t: t.mul_(2)).apply(base[1:])
    part = function(torch, lambda ctx, x: x[:1], jvp=lambda ctx, t: t[:1]).apply(base)
    same = function(torch, lambda ctx, x: x, jvp=lambda ctx, t: t.view_as(t)).apply(base)
    before = tangent(base).tolist(), tangent(part).tolist(), tangent(same).tolist()
    base.mul_(3)
    return before, tangent(part), tangent(same)


@gives(["NotImplementedError", "RuntimeError", "RuntimeError", "ZeroDivisionError"])
@in_a_level
def a_functions_bad_jvp(torch, dual, tangent):
    def using(jvp):
        return fails(lambda: function(torch, lambda ctx, x: x * 2, jvp=jvp).apply(dual()))

    return using(None), using(lambda ctx, t: (t, t)), using(lambda ctx, t: t[:1]), using(lambda ctx, t: 1 / 0)


@gives(
    [
        [[[3, 6], 5], [[7, 11], [3]]],
        [[[3, 6], 5], [[6, 9], 6]],
        [27, [[27, 72], [15]]],
        [27, [[27, 72], [15]]],
        [3, [1, 1]],
        [[3, 6], [1, 2]],
    ]
)
def products_with_a_vector(torch):
    functional, x, w, v = torch.autograd.functional, torch.tensor([1.0, 2.0]), torch.tensor([3.0]), torch.ones(2)

    def pair(x, w):
        return x * w, (x * x).sum()

    def scalar(x, w):
        return (x**3 * w).sum()

    return (
        functional.vjp(pair, (x, w), (v, torch.tensor(2.0))),
        functional.jvp(pair, (x, w), (v, w)),
        functional.hvp(scalar, (x, w), (v, w)),
        functional.vhp(scalar, (x, w), (v, w)),
        functional.vjp(torch.sum, x),
        functional.jvp(lambda w: w * x, w),
    )


@gives(
    [
        [[[[3, 0], [0, 3]], [1, 2]], [[1, 1], 0]],
        [[2, 0], [0, 4]],
        [[[[18, 0], [0, 36]], [3, 12]], [[3, 12], 0]],
        [[0, 0], [0, 0]],
    ]
)
def jacobians_and_hessians(torch):
    functional, x, w = torch.autograd.functional, torch.tensor([1.0, 2.0]), torch.tensor(3.0)
    with torch.no_grad():
        return (
            functional.jacobian(lambda x, w: (x * w, x.sum()), (x, w)),
            functional.jacobian(lambda x: x * x, x, vectorize=True, strategy="forward-mode"),
            functional.hessian(lambda x, w: (x**3 * w).sum(), (x, w)),
            functional.hessian(torch.sum, x, outer_jacobian_strategy="reverse-mode"),
        )


@gives([[[6, 12]], True, [False, False]])
def functional_results_are_differentiable(torch):
    functional, x = torch.autograd.functional, leaf(torch)
    results = functional.jacobian(lambda x: x**3, x, create_graph=True), functional.jvp(torch.exp, x, x, True)[1]
    return (
        torch.autograd.grad(results[0].sum(), x),
        results[1].requires_grad,
        [each.requires_grad for each in functional.vjp(torch.exp, x, x)],
    )


@gives(
    [
        "RuntimeError",
        "RuntimeError",
        "RuntimeError",
        "TypeError",
        "TypeError",
        "RuntimeError",
        "RuntimeError",
        "RuntimeError",
        "RuntimeError",
        "RuntimeError",
        "ok",
    ]
)
def functional_refusals(torch):
    functional, x = torch.autograd.functional, torch.ones(2)
    return (
        fails(lambda: functional.vjp(torch.exp, x)),
        fails(lambda: functional.vjp(torch.exp, x, torch.ones(3))),
        fails(lambda: functional.jvp(torch.exp, x, (x, x))),
        fails(lambda: functional.vjp(torch.exp, (x, 2), x)),
        fails(lambda: functional.vjp(lambda x: "text", x, x)),
        fails(lambda: functional.hessian(torch.exp, x)),
        fails(lambda: functional.jacobian(lambda a, b: a * 2, (x, x), strict=True), "independent"),
        fails(lambda: functional.jacobian(lambda a: a.detach(), x, strict=True)),
        fails(lambda: functional.hessian(torch.sum, x, strict=True)),
        fails(lambda: functional.jacobian(lambda a: a * 2, x, create_graph=True, strict=True), "independent"),
        fails(lambda: functional.jacobian(lambda a: a * 2, x, strict=True)),
    )


def squaring(torch, slope=2, curve=True, jvp_slope=2):
    def forward(ctx, x):
        ctx.save_for_backward(x)
        ctx.save_for_forward(x)
        return x * x

    def backward(ctx, grad):
        return slope * grad * (ctx.saved_tensors[0] if curve else ctx.saved_tensors[0].detach())

    return function(torch, forward, backward, jvp=lambda ctx, t: jvp_slope * t * ctx.saved_tensors[0]).apply


@gives(
    [
        True,
        True,
        "GradcheckError",
        False,
        "GradcheckError",
        "GradcheckError",
        "ValueError",
        True,
        True,
        False,
        True,
        None,
    ]
)
def gradient_checks(torch):
    autograd, x = torch.autograd, leaf(torch, dtype=torch.float64)
    return (
        autograd.gradcheck(squaring(torch), x, check_forward_ad=True, check_batched_grad=False),
        autograd.gradcheck(lambda a, n, b: (a * b * n, b[0]), (x, 2, x), fast_mode=True),
        fails(lambda: autograd.gradcheck(squaring(torch, slope=3), x), "Jacobian mismatch"),
        autograd.gradcheck(squaring(torch, slope=3), x, raise_exception=False),
        fails(lambda: autograd.gradcheck(squaring(torch, jvp_slope=3), x, check_forward_ad=True), "forward mode"),
        fails(lambda: autograd.gradcheck(lambda a: a.detach() * 2, x)),
        fails(lambda: autograd.gradcheck(torch.sin, x.detach())),
        autograd.gradgradcheck(squaring(torch), x, gen_non_contig_grad_outputs=True),
        autograd.gradgradcheck(torch.sin, x, check_fwd_over_rev=True),
        autograd.gradgradcheck(squaring(torch, curve=False), x, raise_exception=False),
        autograd.gradcheck(lambda a: (a * a).sum(), x * 2),
        x.grad,
    )


@gives([[1, 10], "RuntimeError", "RuntimeError"])
@in_a_level
def a_functions_tangents_match_its_outputs(torch, dual, tangent):
    def marking(ctx, x):
        y = x * 2
        ctx.mark_non_differentiable(y)
        return y

    x = dual()
    function(torch, lambda ctx, x: x * 1, jvp=lambda ctx, t: t * 1).apply(x).mul_(5)
    return (
        tangent(x),
        fails(lambda: function(torch, marking, jvp=lambda ctx, t: t).apply(x), "differentiable"),
        fails(lambda: function(torch, lambda ctx, x: x[:1], jvp=lambda ctx, t: t[:1] * 1).apply(x), "view"),
    )
