"""`einsum`, as diagonals, sums and matrix products, from which it gets its derivatives and its speed."""

from __future__ import annotations

import itertools
import math
import re
import string
from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from aiograd._ops.core.arguments import data_of
from aiograd._ops.core.promotion import promote
from aiograd._ops.products import grouped, matmul
from aiograd._ops.strided_views import diagonal
from aiograd._ops.views import permute, reshape, squeeze

if TYPE_CHECKING:
    from aiograd._tensor import Tensor

# A letter; or for a dimension under `...`, its place counted from the last of them, as broadcasting does.
Label = Hashable
_LETTERS = string.ascii_uppercase + string.ascii_lowercase
_SUBSCRIPTS = re.compile(r"([a-zA-Z]*)(\.\.\.)?([a-zA-Z]*)")


class _Term(NamedTuple):
    """An operand, with one label for each of its axes."""

    tensor: Tensor
    labels: list[Label]

    def axes(self, labels: Sequence[Label]) -> list[int]:
        return [self.labels.index(label) for label in labels]


def _from_sublists(args: Sequence[Any]) -> tuple[str, Sequence[Any]]:
    def spelled(sublist: Sequence[Any]) -> str:
        if not all(each is ... or (isinstance(each, int) and 0 <= each < len(_LETTERS)) for each in sublist):
            raise ValueError(f"einsum: a sublist holds integers from 0 to {len(_LETTERS) - 1} and ..., got {sublist}")
        return "".join("..." if each is ... else _LETTERS[each] for each in sublist)

    equation = ",".join(map(spelled, args[1::2]))
    return (f"{equation}->{spelled(args[-1])}", args[:-1:2]) if len(args) % 2 else (equation, args[::2])


def _parts(subscripts: str) -> tuple[str, bool, str]:
    match = _SUBSCRIPTS.fullmatch(subscripts)
    if match is None:
        raise RuntimeError(f"einsum: the subscripts {subscripts!r} must be letters, with at most one '...'")
    return match[1], bool(match[2]), match[3]


def _labels(subscripts: str, shape: Sequence[int]) -> list[Label]:
    before, has_ellipsis, after = _parts(subscripts)
    unnamed = len(shape) - len(before) - len(after)
    if unnamed < 0 or (unnamed and not has_ellipsis):
        raise RuntimeError(f"einsum: the subscripts {subscripts!r} do not fit shape {shape}; give one per dimension")
    return [*before, *range(-unnamed, 0), *after]


def _output_labels(subscripts: str | None, used: list[Any]) -> list[Label]:
    unnamed = sorted({label for label in used if isinstance(label, int)})
    if subscripts is None:
        return [*unnamed, *sorted(label for label in used if isinstance(label, str) and used.count(label) == 1)]
    before, has_ellipsis, after = _parts(subscripts)
    if len(set(before + after) & set(used)) != len(before + after):
        raise RuntimeError(f"einsum: each output subscript in {subscripts!r} must occur once there, and in an input")
    return [*before, *(unnamed if has_ellipsis else []), *after]


def _sizes(terms: Sequence[_Term]) -> dict[Label, int]:
    sizes: dict[Label, int] = {}
    for tensor, labels in terms:
        own = dict(zip(labels, tensor._data.shape))
        for label, size in zip(labels, tensor._data.shape):
            known = sizes.get(label, 1)
            if own[label] != size or (size != known and 1 not in (size, known)):
                shapes = " and ".join(str(term.tensor._data.shape) for term in terms)
                name = label if isinstance(label, str) else "..."
                raise RuntimeError(f"einsum: in shapes {shapes}, the dimensions named {name!r} must have one size")
            sizes[label] = known if size == 1 else size
    return sizes


def _simplified(term: _Term, sizes: dict[Label, int]) -> _Term:
    """The term with each label once, and without the dimensions that only broadcast."""
    tensor, labels = term
    while repeated := [label for label in labels if labels.count(label) > 1]:
        first, second, *_ = (axis for axis, label in enumerate(labels) if label == repeated[0])
        tensor = diagonal(tensor, 0, first, second)
        labels = [*(label for axis, label in enumerate(labels) if axis not in (first, second)), repeated[0]]
    stretched = [axis for axis, size in enumerate(tensor._data.shape) if size != sizes[labels[axis]]]
    kept = [label for axis, label in enumerate(labels) if axis not in stretched]
    return _Term(squeeze(tensor, stretched) if stretched else tensor, kept)


def _summed_to(term: _Term, needed: set[Label]) -> _Term:
    axes = term.axes([label for label in term.labels if label not in needed])
    if not axes:
        return term
    return _Term(term.tensor.sum(axes), [label for label in term.labels if label in needed])


def _contracted(a: _Term, b: _Term, needed: set[Label], sizes: dict[Label, int]) -> _Term:
    a, b = _summed_to(a, needed | set(b.labels)), _summed_to(b, needed | set(a.labels))
    batch = [label for label in a.labels if label in b.labels and label in needed]
    inner = [label for label in a.labels if label not in needed]
    rows = [label for label in a.labels if label not in b.labels]
    columns = [label for label in b.labels if label not in a.labels]
    leading = [batch] if batch else []
    left = grouped(a.tensor, *map(a.axes, (*leading, rows, inner)))
    right = grouped(b.tensor, *map(b.axes, (*leading, inner, columns)))
    left, right = promote("einsum", left, right)  # a sum widens integers
    labels = [*batch, *rows, *columns]
    return _Term(reshape(matmul(left, right) if inner else left * right, [sizes[label] for label in labels]), labels)


def _contract_one_pair(terms: list[_Term], output: list[Label], sizes: dict[Label, int]) -> list[_Term]:
    """Takes the pair whose result is smallest."""
    choices = []
    for i, j in itertools.combinations(range(len(terms)), 2):
        others = [term for at, term in enumerate(terms) if at not in (i, j)]
        needed = set(output).union(*(term.labels for term in others))
        size = math.prod(sizes[label] for label in needed & {*terms[i].labels, *terms[j].labels})
        choices.append((size, i, j, needed, others))
    _, i, j, needed, others = min(choices)
    return [_contracted(terms[i], terms[j], needed, sizes), *others]


def einsum(*args: Any) -> Tensor:
    """Sum products over named dimensions: `einsum("ij,jk->ik", a, b)`, or `einsum(a, [0, 1], b, [1, 2], [0, 2])`."""
    if len(args) < 2:
        raise ValueError("einsum: pass an equation and at least one tensor, or tensors each followed by a sublist")
    equation, operands = (args[0], args[1:]) if isinstance(args[0], str) else _from_sublists(args)
    if len(operands) == 1 and isinstance(operands[0], Sequence):
        operands = operands[0]
    inputs, arrow, result = "".join(equation.split()).partition("->")
    if inputs.count(",") + 1 != len(operands):
        raise RuntimeError(f"einsum: {equation!r} names {inputs.count(',') + 1} operands, but got {len(operands)}")
    shapes = [data_of(operand, "einsum", "each operand").shape for operand in operands]
    terms = list(map(_Term, promote("einsum", *operands), map(_labels, inputs.split(","), shapes)))
    output = _output_labels(result if arrow else None, [label for term in terms for label in term.labels])
    sizes = _sizes(terms)
    terms = [_simplified(term, sizes) for term in terms]
    while len(terms) > 1:
        terms = _contract_one_pair(terms, output, sizes)
    last = _summed_to(terms[0], set(output))
    return permute(last.tensor, last.axes(output))
