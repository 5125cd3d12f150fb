"""A user's program. `make lint` checks it with mypy and pyright, and a test runs it."""

import asyncio
from typing import Any, assert_type

import aiograd as ag
from aiograd import nn, optim

Six = tuple[ag.Tensor, ag.Tensor, ag.Tensor, ag.Tensor, ag.Tensor, ag.Tensor]


class Double(ag.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: ag.Tensor) -> ag.Tensor:
        return x * 2

    @staticmethod
    async def backward(ctx: Any, grad: ag.Tensor) -> ag.Tensor:
        return grad * 2


@ag.no_grad()
async def predict(model: nn.Module, x: ag.Tensor) -> ag.Tensor:
    logits: ag.Tensor = await ag.offload(model, x)
    return logits.softmax(dim=-1)


def check_operators(x: ag.Tensor, n: ag.Tensor) -> None:
    # One operator to a place, since a chain of them can hide an `Any`.
    assert_type((x + 1, x - 1, x * 2, x / 2, x**2, x // 2), Six)
    assert_type((1 + x, 1 - x, 2 * x, 2 / x, 2**x, 2 // x), Six)
    assert_type((x % 2, 2 % x, x @ x, -x, +x, abs(x)), Six)
    assert_type((x < 1, x <= 1, x > 1, x >= 1, x == 1, x != 1), Six)
    assert_type((n & 1, n | 1, n ^ 1, n << 1, n >> 1, ~n), Six)
    assert_type((x.max(), x.max(0).values, x.median(), x.nonzero(), ag.where(x > 0, x, 0), x[0]), Six)


def check_out(x: ag.Tensor, n: ag.Tensor) -> None:
    assert_type((ag.add(x, 1), ag.add(x, 1, out=x), ag.zeros(2, out=x), ag.max(x), ag.special.ndtr(x), x.sinc()), Six)
    assert_type((ag.sort(x, out=(x, n)).values, ag.max(x, 0).values), tuple[ag.Tensor, ag.Tensor])
    ag.max(x, out=x[0])


async def main() -> float:
    check_operators(ag.ones(2), ag.arange(2))
    check_out(ag.ones(2), ag.arange(2))
    model = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 3))
    optimizer = optim.SGD(model.parameters(), lr=0.1)
    x = ag.randn(5, 4, requires_grad=True)

    y = assert_type((1 - x.tanh() * 2 + x @ x.T @ x)[:, :2].reshape(-1).clone().mul_(3).sum(), ag.Tensor)
    assert_type(x.shape[0], int)
    assert_type(x.grad, ag.Tensor | None)
    task = assert_type(y.start_backward(), ag.GraphTask[None])
    async for progress in task.watch():
        assert_type(progress.done, int)
    await task

    loss = nn.functional.cross_entropy(model(Double.apply(x)), ag.tensor([0, 1, 2, 0, 1]))
    grads = assert_type(await ag.autograd.grad_async(loss, list(model.parameters())), tuple[ag.Tensor, ...])
    await optimizer.step_async(grads)
    return float(assert_type(await predict(model, x), ag.Tensor).sum())


if __name__ == "__main__":
    print(round(asyncio.run(main())))
