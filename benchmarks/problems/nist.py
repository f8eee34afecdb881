"""NIST's Statistical Reference Datasets for nonlinear regression, read from their .dat files.

The National Institute of Standards and Technology publishes the 27 files, each with its model, two
starts, certified parameters and the credit for its data. They are not part of this repository.
Use them in float64.
"""

import re
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

# The certified values have this many significant digits.
CERTIFIED_DIGITS = 11
FUNCTIONS = {name: getattr(jnp, name) for name in ("exp", "log", "sin", "cos", "arctan", "pi")}


class Dataset(NamedTuple):
    """`loss` is the residual sum of squares. The first start is far and the second is near."""

    name: str
    loss: Callable
    starts: list[np.ndarray]
    certified: np.ndarray
    standard_errors: np.ndarray


def load(folder):
    """Every data set in the folder, by name."""
    paths = sorted(Path(folder).glob("*.dat"))
    if not paths:
        raise FileNotFoundError(f"{folder} has none of NIST's .dat files, such as Misra1a.dat.")
    return {path.stem: read(path) for path in paths}


def read(path):
    text = Path(path).read_text()
    rows = re.findall(r"^\s*b\d+ =(.*)$", text, re.MULTILINE)
    far, near, certified, standard_errors = np.loadtxt(rows).T
    header, *observations = text.rpartition("Data:")[-1].strip().splitlines()
    columns = dict(zip(header.split(), np.loadtxt(observations).T))
    parameters = [f"b{i + 1}" for i in range(len(rows))]
    formula = _residual_formula(text, path)
    if unknown := set(formula.co_names) - {*FUNCTIONS, *columns, *parameters}:
        raise ValueError(f"The model in {path} uses the unknown names {sorted(unknown)}.")

    def loss(b):
        names = FUNCTIONS | columns | dict(zip(parameters, b))
        return (eval(formula, {"__builtins__": {}}, names) ** 2).sum()

    return Dataset(Path(path).stem, loss, [far, near], certified, standard_errors)


def _residual_formula(text, path):
    """A file states its model as `y = ... + e`, which is Python but for its square brackets."""
    model = text.partition("Model:")[-1].replace("[", "(").replace("]", ")")
    response, prediction = re.search(r"(y|log\(y\))\s*=(.*?)\+\s*e\s", model, re.DOTALL).groups()
    return compile(f"({prediction}) - {response}", str(path), "eval")


def digits(found, certified):
    """The fewest correct significant digits of any parameter."""
    error = np.max(np.abs(np.asarray(found) / certified - 1))
    if not np.isfinite(error):
        return 0.0
    return float(np.log10(1 / np.clip(error, 10.0**-CERTIFIED_DIGITS, 1)))
