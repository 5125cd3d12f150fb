"""A service that learns film ratings as they arrive, one a request, in tables of a million rows.

python examples/recommender_service.py                the demonstration: 100,004 real ratings, and a crash halfway
python examples/recommender_service.py --workers 2    the same, with one model behind two web processes
python examples/recommender_service.py --serve --checkpoint recommender.safetensors    only the service
"""

import math
import os
import zlib
from contextlib import asynccontextmanager
from typing import Annotated

from fastapi import FastAPI
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from pydantic import BaseModel, Field

import aiograd as ag
from aiograd import nn
from aiograd.asgi import CancelOnDisconnect
from aiograd.serving import Learner

ROWS, FACTORS = 1_000_000, 8
LOWEST, TYPICAL, HIGHEST = 0.5, 3.5, 5.0

Id = Annotated[int, Field(ge=0, lt=2**63, strict=True)]


class Question(BaseModel):
    user: Id
    movie: Id

    def rows(self):
        """Hashed, so that a new user or film needs no room made for it."""
        return tuple(zlib.crc32(each.to_bytes(8)) % ROWS for each in (self.user, self.movie))


class Rating(Question):
    stars: float = Field(strict=True)
    key: str = Field(pattern=r"^[\w-]{1,64}$")  # the sender's name for this rating, so that a retry counts once


class BiasedFactors(nn.Module):
    """Each row holds a bias, then the factors."""

    def __init__(self):
        super().__init__()
        self.users, self.movies = (
            nn.Embedding.from_pretrained(ag.randn(ROWS, 1 + FACTORS).mul_(0.01), freeze=False, sparse=True)
            for _ in range(2)
        )

    def forward(self, user_rows, movie_rows):
        user, movie = self.users(user_rows), self.movies(movie_rows)
        return TYPICAL + user[:, 0] + movie[:, 0] + (user[:, 1:] * movie[:, 1:]).sum(1)


def squared_errors(predicted, stars):
    # Checked here, the scale binds every process that shares the Learner, which refuses an example whose loss is NaN
    # and learns the rest. An `if` on the values would keep the step from being captured.
    return ag.where((stars >= LOWEST) & (stars <= HIGHEST), (predicted - stars).square(), math.nan)


def make_learner(checkpoint, checkpoint_seconds):
    ag.manual_seed(0)
    model = BiasedFactors()
    # The load sets the size of the batches. These values do well from 3 ratings a step to 32.
    optimizer = ag.optim.Adagrad(model.parameters(), lr=0.2, initial_accumulator_value=0.01)
    checkpoint.parent.mkdir(parents=True, exist_ok=True)
    return Learner(
        model, optimizer, squared_errors, checkpoint=checkpoint, checkpoint_seconds=checkpoint_seconds, capture=True
    )


def create_app(learner, unavailable=()):
    """Serves a `Learner` or a remote one, and enters it. The errors in `unavailable` get a 503, as overload does."""

    @asynccontextmanager
    async def lifespan(app):
        async with learner:
            yield

    app = FastAPI(lifespan=lifespan)
    app.add_middleware(CancelOnDisconnect)

    @app.post("/learn")
    async def learn(rating: Rating):
        # The error is that of the prediction from before this rating's step. A retry gets the same one.
        squared_error = await learner.learn(rating.rows(), rating.stars, key=rating.key)
        return JSONResponse({"squared_error": squared_error, "process": os.getpid()})

    @app.post("/predict")
    async def predict(question: Question):
        stars = (await learner.predict(question.rows())).item()
        return JSONResponse({"stars": min(max(stars, LOWEST), HIGHEST)})

    @app.get("/statistics")
    async def statistics():
        counts, calls = learner.statistics(), learner.capture_statistics()
        if not isinstance(learner, Learner):
            counts, calls = await counts, await calls
        return {**counts._asdict(), "capture": calls}

    async def try_later(request, error):
        return JSONResponse({"detail": "try again, with the same key"}, 503, headers={"Retry-After": "1"})

    for kind in ag.Overloaded, *unavailable:
        app.add_exception_handler(kind, try_later)

    @app.exception_handler(ag.NonFiniteError)
    async def off_the_scale(request, error):
        message = f"stars must be from {LOWEST} to {HIGHEST}"
        return JSONResponse({"detail": [{"loc": ["body", "stars"], "msg": message}]}, 422)

    @app.exception_handler(RequestValidationError)
    async def invalid(request, error):
        # FastAPI's own answer repeats the input, which fails with a 500 if that was NaN.
        return JSONResponse({"detail": [{"loc": each["loc"], "msg": each["msg"]} for each in error.errors()]}, 422)

    return app


if __name__ == "__main__":
    import recommender_processes

    recommender_processes.main(make_learner, create_app, __doc__)
