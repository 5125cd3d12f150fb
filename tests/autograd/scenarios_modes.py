"""Grad, inference and anomaly mode."""

import warnings

from tests.autograd.scenario import fails, function, gives, leaf, name, on_backward


@gives([[False, True, True, False, True, False], "TypeError"])
def nesting(torch):
    x, log = leaf(torch), []
    with torch.no_grad():
        log.append((x * 2).requires_grad)
        with torch.enable_grad():
            log.append((x * 2).requires_grad)
        with torch.set_grad_enabled(True):
            log.append(torch.is_grad_enabled())
        log += [torch.is_grad_enabled(), torch.ones(1, requires_grad=True).requires_grad]
    torch.set_grad_enabled(False)
    log.append(torch.is_grad_enabled())
    torch.set_grad_enabled(True)
    return log, fails(lambda: torch.set_grad_enabled(0))


@gives([True, [False, False, False, False, True, True], "recording", "Documented."])
def decorators(torch):
    def recording():
        """Documented."""
        return torch.is_grad_enabled()

    switches = torch.no_grad(), torch.no_grad, torch.set_grad_enabled(False), torch.inference_mode, torch.enable_grad
    decorated = [switch(recording) for switch in (*switches, torch.inference_mode(False))]
    return recording(), [each() for each in decorated], decorated[0].__name__, decorated[1].__doc__


@gives(["ZeroDivisionError", True])
def an_error_restores_the_mode(torch):
    return fails(torch.no_grad()(lambda: 1 / 0)), torch.is_grad_enabled()


@gives([[False, True, None, False], ["sent", False], True])
def generators(torch):
    @torch.no_grad()
    def generate():
        try:
            log.append((yield torch.is_grad_enabled()))
            yield
        except KeyError:
            yield torch.is_grad_enabled()
        finally:
            log.append(torch.is_grad_enabled())

    log, generator = [], generate()
    found = next(generator), torch.is_grad_enabled(), generator.send("sent"), generator.throw(KeyError())
    generator.close()
    return found, log, torch.is_grad_enabled()


@gives([False, False, False])
def switches_can_be_cloned_and_inspected(torch):
    with torch.no_grad().clone():
        inside = torch.is_grad_enabled()
    with torch.inference_mode(False).clone():
        return inside, torch.is_inference_mode_enabled(), torch.inference_mode(False).mode


@gives(
    [
        [True, True, False, False, False, True, False, True],
        [[False, True], True, True, None],
        "RuntimeError",
        "ok",
        "RuntimeError",
        "RuntimeError",
        "RuntimeError",
        "RuntimeError",
        "ok",
        "RuntimeError",
    ]
)
def inference_tensors(torch):
    x = leaf(torch)
    with torch.inference_mode():
        made, computed, view = torch.ones(2), x * 2, x[:1]
        flagged = torch.ones(2, requires_grad=True)
        made.add_(1)
        with torch.enable_grad():
            inside = (x * 2).requires_grad, torch.is_grad_enabled()
        with torch.inference_mode(False):
            normal = x * 2
    results = made, computed, view, normal, made + 1, made[:1], made.clone(), made.detach()
    return (
        [each.is_inference() for each in results],
        (inside, normal.requires_grad, flagged.requires_grad, made[:1]._base),
        fails(lambda: made * x, "inference"),
        fails(lambda: (made + x).sum().backward()),
        fails(lambda: made.add_(1), "inference"),
        fails(lambda: made[:1].add_(1), "inference"),
        fails(lambda: made._version, "inference"),
        fails(made.requires_grad_, "inference"),
        fails(lambda: made.requires_grad_(False)),
        fails(lambda: function(torch, lambda ctx, x: ctx.save_for_backward(made) or x * 1).apply(x), "inference"),
    )


@gives([True, "ok"])
def an_inference_tensor_that_requires_grad(torch):
    with torch.inference_mode():
        flagged = torch.ones(2, requires_grad=True)
    return (flagged + 1).requires_grad, fails(lambda: (flagged + leaf(torch)).sum().backward())


@gives([[3, 4], 2, "MulBackward0", False, [1, 0], "RuntimeError"])
def writes_inside_inference_mode(torch):
    x = leaf(torch)
    y = x * 1
    part, saving = y[:1], y.sin()
    with torch.inference_mode():
        y.mul_(2)
        part.add_(1)
        x.add_(1)
    (part * 1).sum().backward(retain_graph=True)
    return y, y._version, name(y.grad_fn), y.is_inference(), x.grad, fails(saving.sum().backward, "modified")


@gives([2, 4])
def a_pass_inside_inference_mode(torch):
    x = leaf(torch)
    y = (x * x).sum()
    with torch.inference_mode():
        y.backward()
    return x.grad


@gives(["RuntimeError", "ok"])
def anomaly_mode_finds_nan(torch):
    def run(**options):
        x = leaf(torch, 0)
        with torch.autograd.detect_anomaly(**options):
            (x.sqrt() * 0).sum().backward()

    unchecked = leaf(torch, 0)
    (unchecked.sqrt() * 0).sum().backward()
    return fails(run, "SqrtBackward0", "returned nan values"), fails(lambda: run(check_nan=False))


@gives("RuntimeError")
def anomaly_mode_names_a_functions_output(torch):
    custom = function(torch, lambda ctx, a, b: a + b, lambda ctx, g: (g, g * float("nan")))
    y = custom.apply(leaf(torch), leaf(torch)).sum()
    with torch.autograd.set_detect_anomaly(True):
        return fails(y.backward, "CustomBackward", "nan", " 1")


@gives([[[False, True], [True, False], [False, True], [True, False], [True, True]], [False, True]])
def anomaly_mode_is_restored(torch):
    def state():
        return torch.is_anomaly_enabled(), torch.is_anomaly_check_nan_enabled()

    log = [state()]
    with torch.autograd.detect_anomaly(check_nan=False):
        log.append(state())
        with torch.autograd.set_detect_anomaly(False):
            log.append(state())
        log.append(state())
    torch.autograd.set_detect_anomaly(True)
    log.append(state())
    torch.autograd.set_detect_anomaly(False)
    return log, state()


@gives([True, True, True])
def anomaly_mode_shows_each_forward_call(torch):
    def first_forward(x):
        return function(torch, lambda ctx, x: x * 1, failing_later).apply(x)

    def failing_later(ctx, grad):
        return on_backward(torch, lambda g: 1 / 0, grad)

    x = leaf(torch)
    with warnings.catch_warnings(record=True) as caught, torch.autograd.detect_anomaly():
        warnings.simplefilter("always")
        y = first_forward(x)
        (first,) = torch.autograd.grad((y * y).sum(), x, create_graph=True)
        try:
            first.sum().backward()
        except ZeroDivisionError as error:
            shown = "".join([*getattr(error, "__notes__", ()), *(str(each.message) for each in caught)])
    return "in failing_later" in shown, "in first_forward" in shown, "traceback_" in y.grad_fn.metadata


@gives(["TypeError", False])
def anomaly_mode_takes_only_a_bool(torch):
    return fails(lambda: torch.autograd.set_detect_anomaly("no")), torch.is_anomaly_enabled()
