import asyncio
import sys

from tests.soak import crashes, learning, overload, passes, transactions

size, seed = (*map(int, sys.argv[1:]), *(20_000, 0)[len(sys.argv) - 1 :])
outcomes, blocks = asyncio.run(passes.soak(size, seed))
print(f"{size} passes, gradients exact: {outcomes}; allocated blocks after each quarter: {blocks}", flush=True)
print(f"transactions, each counted once: {asyncio.run(transactions.soak(size // 5, seed))}", flush=True)
print(f"a Learner, each example counted once: {asyncio.run(learning.soak(size, seed))}", flush=True)
print(f"SIGKILL in saves, every checkpoint of one step: {asyncio.run(crashes.soak(size // 2_000, seed))}", flush=True)
for max_waiting in 32, 256:
    print(f"overload with max_waiting={max_waiting}: {asyncio.run(overload.soak(size, max_waiting))}", flush=True)
