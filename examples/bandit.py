"""Learn which of four banners gets clicked, with each backward pass waiting for its visitor.

python examples/bandit.py
"""

import asyncio
import random

import aiograd as ag

CLICK_RATES = [0.1, 0.3, 0.8, 0.2]
VISITORS_AT_ONCE = 16
BASELINE = 0.4  # subtracting a constant from the reward lowers the variance and adds no bias


async def visitor(banner: int, chance: random.Random) -> float:
    clicked = chance.random() < CLICK_RATES[banner]
    await asyncio.sleep(chance.uniform(0, 0.01))
    return clicked - BASELINE


async def show_banner(logits: ag.Tensor, chance: random.Random) -> None:
    banner = ag.stochastic.categorical(logits.softmax(0))
    banner.reinforce(visitor(banner.item(), chance))
    await banner.backward_async()  # the other visitors' passes go on while this one waits


async def train(rounds: int = 60) -> list[float]:
    ag.manual_seed(0)
    chance = random.Random(0)
    logits = ag.zeros(len(CLICK_RATES), requires_grad=True)
    optimizer = ag.optim.SGD([logits], lr=2 / VISITORS_AT_ONCE)
    for _ in range(rounds):
        optimizer.zero_grad()
        await asyncio.gather(*(show_banner(logits, chance) for _ in range(VISITORS_AT_ONCE)))
        optimizer.step()
    return logits.softmax(0).tolist()


if __name__ == "__main__":
    for rate, share in zip(CLICK_RATES, asyncio.run(train())):
        print(f"the banner that {rate:.0%} click is shown to {share:.0%}")
