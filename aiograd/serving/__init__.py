"""Online learning in a service: each request brings one example, and batching them is the Learner's job."""

from aiograd.serving._learner import Learner, LearnerStatistics

__all__ = ["Learner", "LearnerStatistics"]
