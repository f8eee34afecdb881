"""Small problems of the CUTEst collection (Gould, Orban and Toint 2015), as sif2jax ports them.

cutest_names.txt lists those that the benchmarks use. Use them in float64.
"""

import ast
import functools
import importlib
import importlib.util
import sys
import types
from pathlib import Path

import jax.numpy as jnp

from problems.common import Problem, floats

NAMES = Path(__file__).with_name("cutest_names.txt").read_text().split()
FAMILIES = "_unconstrained_minimisation", "_bounded_minimisation", "_quadratic_problems"


def load(name):
    """A `Problem` whose `init` ignores its key and gives the standard start, inside any bounds."""
    if name not in NAMES:
        raise ValueError(f"{name} is not listed in cutest_names.txt.")
    source = getattr(importlib.import_module(_modules()[name]), name)()
    start, bounds = floats(source.y0), getattr(source, "bounds", None)
    # A free problem may have no bounds, or only infinite ones.
    if bounds is None or jnp.isinf(floats(bounds)).all():
        bounds = None
    else:
        bounds = tuple(map(floats, bounds))
        start = jnp.clip(start, *bounds)
    return Problem(lambda key=None: start, lambda x: source.objective(x, source.args), bounds)


@functools.cache
def _modules():
    """The module that defines each problem, read from the imports of its family.

    `import sif2jax` builds all of its problems, which takes minutes. So empty packages stand in for
    those on the way to a problem's module, and only that module is run.
    """
    spec = importlib.util.find_spec("sif2jax")
    if spec is None:
        raise ModuleNotFoundError('CUTEst needs sif2jax: pip install ".[benchmarks]"')
    root = Path(spec.origin).parent
    families = [root / "cutest" / family for family in FAMILIES]
    for folder in (root, root / "cutest", *families):
        package = types.ModuleType(".".join(folder.relative_to(root.parent).parts))
        package.__path__ = [str(folder)]
        sys.modules.setdefault(package.__name__, package)
    return {
        alias.name: f"sif2jax.cutest.{folder.name}.{statement.module}"
        for folder in families
        for statement in ast.parse((folder / "__init__.py").read_text()).body
        if isinstance(statement, ast.ImportFrom) and statement.level == 1
        for alias in statement.names
    }
