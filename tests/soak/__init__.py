"""Long random runs of passes, transactions and Learners, whose results are known exactly.

python -m tests.soak [PASSES [SEED]]      the other parts grow with PASSES
"""

from tests.soak.passes import soak

__all__ = ["soak"]
