"""A service that learns handwritten digits online, from many requests at once, with no lock.

Run this file for a demo that drives it over HTTP. With `--serve` it stays up afterwards.
"""

import asyncio
from contextlib import asynccontextmanager
from typing import Annotated

from fastapi import FastAPI
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from pydantic import BaseModel, Field

import aiograd as ag
from aiograd import nn
from aiograd.asgi import CancelOnDisconnect

USUAL_BATCH = 32

Image = Annotated[list[Annotated[float, Field(ge=0, le=16, strict=True)]], Field(min_length=64, max_length=64)]
Label = Annotated[int, Field(ge=0, le=9, strict=True)]


class Example(BaseModel):
    pixels: Image
    label: Label


class Batch(BaseModel):
    # So few that the forward pass is shorter than a trip to a thread. A longer one belongs in `ag.offload`.
    examples: list[Example] = Field(min_length=1, max_length=256)


class Question(BaseModel):
    pixels: Image


def centred(pixels):
    return ag.tensor(pixels) / 8 - 1


def create_app():
    model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))
    optimizer = ag.optim.Adam(model.parameters(), lr=2e-3, fused=True)

    @ag.capture
    def loss_of(images, labels):
        return nn.functional.cross_entropy(model(images), labels)

    @asynccontextmanager
    async def lifespan(app):
        async with ag.Engine(max_steps=256):
            # Optional. Any other size of batch is compiled in the background, once it has come a few times.
            await loss_of.warm_up(ag.zeros(USUAL_BATCH, 64), ag.zeros(USUAL_BATCH, dtype=ag.int64))
            yield

    app = FastAPI(lifespan=lifespan)
    app.add_middleware(CancelOnDisconnect)
    app.state.model = model

    @app.post("/learn")
    async def learn(batch: Batch):
        images = centred([example.pixels for example in batch.examples])
        labels = ag.tensor([example.label for example in batch.examples])
        # A request is one step, whole or not at all: the timeout, like a disconnect, leaves the model as it was.
        async with asyncio.timeout(10), ag.optim.transaction(optimizer):
            loss = loss_of(images, labels)
            await loss.backward_async()
        return {"loss": loss.item()}

    @app.post("/predict")
    @ag.no_grad()
    async def predict(question: Question):
        probabilities = model(centred(question.pixels)).softmax(dim=0)
        return {"digit": probabilities.argmax().item(), "probability": probabilities.max().item()}

    @app.get("/health")
    async def health():
        load = ag.current_engine().statistics()
        return {"steps": load.steps, "running": load.running, "finished": load.finished}

    @app.get("/capture")
    async def capture():
        return loss_of.statistics()

    @app.exception_handler(ag.Overloaded)
    @app.exception_handler(TimeoutError)
    async def too_busy(request, error):
        return JSONResponse({"detail": "too busy; nothing was learned"}, 503, headers={"Retry-After": "1"})

    @app.exception_handler(RequestValidationError)
    async def invalid(request, error):
        # FastAPI's own answer repeats the input, which fails with a 500 if that was NaN.
        return JSONResponse({"detail": [{"loc": each["loc"], "msg": each["msg"]} for each in error.errors()]}, 422)

    return app


if __name__ == "__main__":
    import digits_demo

    digits_demo.main(create_app)
