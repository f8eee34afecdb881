"""Full-batch problems for benchmarks/convergence.py. Importing a module registers its problems."""

from problems import analytic, imaging, networks, physics, statistics  # noqa: F401
from problems.common import PROBLEMS

__all__ = ["PROBLEMS"]
