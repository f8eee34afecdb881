"""The benchmarks' problems. Importing a module of full-batch problems registers them."""

from problems import analytic, imaging, networks, physics, set_aside, statistics  # noqa: F401
from problems.common import LONG_RUNS, PROBLEMS

__all__ = ["LONG_RUNS", "PROBLEMS"]
