"""`grad_dtype`, `.data`, swapping, subclasses, copies and lifetimes."""

import copy
import gc
import pickle
import weakref

import numpy as np

from tests.autograd.scenario import dtype_name, fails, function, gives, leaf, name, on_backward


def text(dtype):
    return str(dtype).removeprefix("torch.")


@gives(
    [
        ["float32", "float32", [2, 2], ["float32", "float32", "float32"], "float32"],
        ["float64", "float64", [2, 2], ["float64", "float64", "float64"], "float64"],
        ["float16", "float16", [2, 2], ["float16", "float16", "float16"], "float16"],
        ["None", "float64", [2, 2], ["float64", "float64", "float32"], "float32"],
    ]
)
def grad_dtype_casts(torch):
    found = []
    for chosen in ("unset", torch.float64, torch.float16, None):
        x, seen = leaf(torch), []
        if not isinstance(chosen, str):
            x.grad_dtype = chosen
        x.register_hook(lambda g, seen=seen: seen.append(dtype_name(g)))
        for _ in range(2):
            on_backward(torch, lambda g: g.double(), x).sum().backward()
        (returned,) = torch.autograd.grad((x * x).sum(), x, create_graph=True)
        found.append((text(x.grad_dtype), dtype_name(x.grad), x.grad, seen, dtype_name(returned)))
    return found


@gives(
    [
        [
            "RuntimeError",
            "RuntimeError",
            "RuntimeError",
            "RuntimeError",
            "ok",
            "RuntimeError",
            "ok",
            "RuntimeError",
            "ok",
            "ok",
        ],
        "float32",
    ]
)
def grad_dtype_refusals(torch):
    x, wide = leaf(torch), torch.ones(2, dtype=torch.float64)
    found = [fails(lambda: (x * 1).grad_dtype, "leaf"), fails(lambda: setattr(x * 1, "grad_dtype", None), "leaf")]
    for attribute, value in (
        ("grad_dtype", "wide"),
        ("grad", wide),
        ("grad_dtype", torch.float64),
        ("grad", torch.ones(2)),
        ("grad", wide),
        ("grad_dtype", torch.float32),
        ("grad_dtype", None),
        ("grad", torch.ones(2)),
    ):
        found.append(fails(lambda attribute=attribute, value=value: setattr(x, attribute, value)))
    return found, text(torch.ones(1).grad_dtype)


@gives(["float64", [3, 3]])
def grad_dtype_set_after_forward(torch):
    x = leaf(torch)
    y = (x * 2).sum()
    x.grad_dtype = torch.float64
    y.backward()
    x.backward(torch.ones(2))
    return dtype_name(x.grad), x.grad


@gives(["float32", [4, 4], "float32"])
def grad_dtype_none_adds_mixed_dtypes(torch):
    x = leaf(torch)
    x.grad_dtype = None
    (x * 2).sum().backward()
    on_backward(torch, lambda g: g.double(), x).sum().backward()
    y = x * 1
    y.retain_grad()
    on_backward(torch, lambda g: g.double(), y).sum().backward()
    return dtype_name(x.grad), x.grad, dtype_name(y.grad)


@gives("float16")
def materialized_zeros_have_the_inputs_dtype(torch):
    x, unused = leaf(torch), leaf(torch, dtype=torch.float16)
    unused.grad_dtype = None
    return dtype_name(torch.autograd.grad(x.sum(), unused, materialize_grads=True)[0])


@gives([[[6, 7, 8], [10, 12, 14], "float64", True, 0, False], "RuntimeError", "TypeError", "RuntimeError"])
def assigning_data(torch):
    x, other = leaf(torch), torch.tensor([5.0, 6.0, 7.0], dtype=torch.float64)
    x.data = other
    (x * x).sum().backward()
    other.add_(1)
    return (
        (x, x.grad, dtype_name(x.grad), x.is_leaf, x._version, x.data.requires_grad),
        fails(lambda: setattr(x, "data", torch.tensor([1]))),
        fails(lambda: setattr(x, "data", [1.0])),
        fails(lambda: delattr(x, "data")),
    )


@gives([20, 24])
def assigning_data_keeps_the_history(torch):
    x = leaf(torch)
    y = x * 2
    y.data = torch.tensor([5.0, 6.0])
    (y * y).sum().backward()
    return x.grad


@gives([2, 4], pytorch=[10, 12])
def a_graph_keeps_the_data_that_it_saw(torch):
    x = leaf(torch)
    y = (x * x).sum()
    x.data = torch.tensor([5.0, 6.0])
    y.backward()
    return x.grad


@gives([[7], False, "Marked", False, [1, 2], [5, 5], "a", "Tensor"])
def swapping(torch):
    class Marked(torch.Tensor):
        pass

    a, b = leaf(torch), torch.tensor([7.0]).as_subclass(Marked).detach()
    (a * 2).sum().backward()
    a.label = "a"
    torch.utils.swap_tensors(a, b)
    (b * 3).sum().backward()
    return a, a.requires_grad, type(a).__name__, hasattr(a, "label"), b, b.grad, b.label, type(b).__name__


@gives([3, 3])
def swapping_histories(torch):
    x = leaf(torch)
    a, b = x * 2, x * 3
    torch.utils.swap_tensors(a, b)
    a.sum().backward()
    return x.grad


@gives(["RuntimeError", "RuntimeError", True])
def swapping_refusals(torch):
    a, b = leaf(torch), leaf(torch)
    y = (a + 1).sum()
    torch.utils.swap_tensors(a, b)
    reference = weakref.ref(a)
    return fails(y.backward, "swap_tensors"), fails(lambda: torch.utils.swap_tensors(a, b), "weakref"), reference() is a


@gives(
    [
        ["Marked", "Marked", "Marked", "Marked", "Marked", "Marked", "Marked", "Marked", "Marked", "Marked"],
        "AliasBackward0",
        [2, 4],
        [2, 3],
        "Tensor",
    ]
)
def subclasses_stay_in_the_graph(torch):
    class Marked(torch.Tensor):
        pass

    x = leaf(torch)
    y = x.as_subclass(Marked)
    results = y, y * 2, x + y, y[0], y.sum(), y.detach(), torch.cat([x, y]), y.clone(), y.data, Marked([1.0])
    (y * y).sum().backward()
    y.data.add_(1)
    return [type(each).__name__ for each in results], name(y.grad_fn), x.grad, x, type(x.grad).__name__


@gives([[1, 2], "mine", "Labelled", True, [1, 1], None])
def subclasses_with_constructors(torch):
    class Labelled(torch.Tensor):
        def __new__(cls, data, label):
            return super().__new__(cls, data)

        def __init__(self, data, label):
            self.label = label

    class Wrapping(torch.Tensor):
        def __new__(cls, data):
            return torch.Tensor._make_subclass(cls, data, True)

    x = leaf(torch)
    made, wrapped = Labelled([1.0, 2.0], "mine"), Wrapping(x * 2)
    wrapped.sum().backward()
    return made, made.label, type(made * 2).__name__, wrapped.is_leaf, wrapped.grad, x.grad


@gives("mine")
def attributes_live_as_long_as_the_graph_holds_the_leaf(torch):
    x = leaf(torch)
    x.label = "mine"
    y = x + 1
    del x
    return y.grad_fn.next_functions[0][0].variable.label


@gives([[1, 2], True, "mine", [3, 3], True, True])
def pickling(torch):
    x = leaf(torch)
    x.label = "mine"
    (x * 2).sum().backward()
    first, second, computed = pickle.loads(pickle.dumps([x, x, x * 2]))
    (first * 3).sum().backward()
    return first, first is second, first.label, first.grad, computed.requires_grad, computed.is_leaf


@gives([[1, 2], [2, 2], False, [2, 3], True, "RuntimeError"])
def copying(torch):
    x = leaf(torch)
    x.labels = ["mine"]
    (x * 2).sum().backward()
    deep, shallow = copy.deepcopy(x), copy.copy(x)
    x.data.add_(1)
    x.grad.zero_()
    return (
        deep,
        deep.grad,
        deep.labels is x.labels,
        shallow,
        shallow.is_leaf,
        fails(lambda: copy.deepcopy(x * 2), "deepcopy"),
    )


@gives([[1, 1], [[0, 0], [0, 0]]])
def deep_copies_of_aliases_are_aliases(torch):
    base = torch.zeros(2, 2)
    whole, row = copy.deepcopy([base, base[0]])
    whole.add_(1)
    return row, base


@gives([True, True])
def an_output_does_not_keep_its_inputs_tensor_alive(torch):
    inner = leaf(torch) * 2
    reference, y = weakref.ref(inner), inner + 1
    del inner
    return reference() is None, y.requires_grad


@gives([False, True])
def a_functions_saved_tensors_are_freed_by_the_pass(torch):
    def forward(ctx, x):
        kept = x * 2
        references.append(weakref.ref(kept))
        ctx.save_for_backward(kept)
        return x * 1

    references = []
    y = function(torch, forward, lambda ctx, g: g).apply(leaf(torch)).sum()
    gc.collect(0)
    before = references[0]() is None
    y.backward()
    return before, references[0]() is None


@gives(["RuntimeError", [1]])
def swapping_a_tensor_that_has_views(torch):
    base = leaf(torch) * 1
    view = base[:1]
    return fails(lambda: torch.utils.swap_tensors(base, torch.ones(1))), view


@gives([["Slotted", "Slotted", "Slotted", "Slotted"], [1], "a", False, "RuntimeError"])
def subclasses_with_slots(torch):
    class Slotted(torch.Tensor):
        __slots__ = ("label",)

    a, b = Slotted([1.0]), torch.Tensor._make_subclass(Slotted, torch.zeros(1))
    a.label = "a"
    kinds = [type(each).__name__ for each in (a * 2, a.detach(), a.data, leaf(torch).as_subclass(Slotted))]
    torch.utils.swap_tensors(a, b)
    return kinds, b, b.label, hasattr(a, "label"), fails(lambda: torch.utils.swap_tensors(a, torch.ones(1)), "slots")


@gives([["TypeError"] * 5, [2, 3], [1]])
def constructors_ignore_no_argument(torch):
    refused = [
        lambda: torch.Tensor([1], requires_grad=True),
        lambda: torch.Tensor([1], dtype=torch.int64),
        lambda: torch.Tensor([1], [2]),
        lambda: torch.Tensor(torch.ones(1), 2),
        lambda: torch.LongTensor(torch.ones(1)),
    ]
    sized = torch.Tensor(np.int64(2), np.int64(3))
    return [fails(each) for each in refused], list(sized.shape), torch.FloatTensor([1], device="cpu")


@gives([3, 3])
def constructors_keep_a_tensors_history(torch):
    x = leaf(torch)
    (torch.Tensor(x) + torch.FloatTensor(x) + x.new(x)).sum().backward()
    return x.grad


@gives(["float64", True, False, "float32"])
def conversions_by_position(torch):
    x = torch.ones(2)
    same, copied = x.to(torch.float32, True), x.to("cpu", torch.float32, False, True)
    converted, back = x.to("cpu", torch.float64, True), x.double().type(torch.Tensor)
    return dtype_name(converted), same is x, copied is x, dtype_name(back)


@gives([24, 24, 36, 36])
def sizes_stay_sizes(torch):
    shape, more = torch.ones(2, 3).shape, (4,)
    return [size.numel() for size in (shape + more, more + shape, shape * 2, 2 * shape)]
