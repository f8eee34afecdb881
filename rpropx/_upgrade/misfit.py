"""The error for a saved state that does not fit, with the place and the likely cause."""

import contextlib
from collections.abc import Iterator

import jax
import numpy as np

from rpropx._accelerated.state import AcceleratedState
from rpropx._classic.elementwise import RpropState
from rpropx._classic.full_backtracking import FullBacktrackingState
from rpropx._core.leaves import PyTree
from rpropx._inspect import STATES
from rpropx._minibatch.state import MinibatchState
from rpropx._minimize.result import RunState
from rpropx._upgrade.nodes import contents, is_array, is_leaf
from rpropx._wrappers.accumulate import AccumulateState

STATE_CLASSES = (*STATES, AccumulateState, RunState)

OTHER_OPTIMIZER = (
    "It was saved for another optimizer, other wrappers or another tree of parameters. Build "
    "`like` as the saved run was built, and pass the same part of both."
)

_OTHER_MODEL = (
    "It was saved with another `memory` or `dense`. Pass the same settings to `accelerated_rprop`."
)

_NARROWED = (
    "It was saved with `jax_enable_x64`, and has been narrowed or cast since. Turn that on before "
    "you read the file."
)

# Fields are compared in order, so the parameters are known to fit by the time that one of these
# does not. What is left to blame is the setting that shapes the field.
_SETTINGS: dict[tuple[type, str], str] = {
    (RpropState, "prev_updates"): (
        "Only one of the two optimizers has `bounds`. Give this one bounds if the saved one had "
        "them, and none otherwise."
    ),
    (RpropState, "due_shrink"): _NARROWED,
    (FullBacktrackingState, "width"): _NARROWED,
    (MinibatchState, "width"): _NARROWED,
    (MinibatchState, "remainders"): (
        "The parameters had another dtype: only one side has them in half precision. Call `init` "
        "on parameters of the saved dtype."
    ),
    (MinibatchState, "bases"): (
        "It was saved with another `basis`. Pass the same one to `minibatch_rprop`."
    ),
    (AcceleratedState, "limited"): _OTHER_MODEL,
    (AcceleratedState, "dense"): _OTHER_MODEL,
}


class Misfit(Exception):
    """What was found and why it may be so. It learns its place on the way up the tree."""

    def __init__(self, finding: str, cause: str, may_be_a_setting: bool = False):
        self.finding, self.cause, self.may_be_a_setting = finding, cause, may_be_a_setting
        self.path: list[str] = []

    def __str__(self) -> str:
        place = f" at `{'.'.join(self.path)}`" if self.path else ""
        return f"`saved` does not fit `like`{place}: {self.finding}. {self.cause}"


@contextlib.contextmanager
def inside(parent: PyTree, name: str) -> Iterator[None]:
    """Tell any misfit in this block that it lies in the child `name` of `parent`."""
    try:
        yield
    except Misfit as misfit:
        misfit.path.insert(0, name)
        if misfit.may_be_a_setting:
            misfit.cause = _SETTINGS.get((type(parent), name), misfit.cause)
        raise


def other_structure(saved: PyTree, like: PyTree) -> Misfit:
    finding = f"it has {_described(saved)} where `like` has {_described(like)}"
    return Misfit(finding, OTHER_OPTIMIZER, may_be_a_setting=True)


def other_shape(saved: tuple[int, ...], like: tuple[int, ...]) -> Misfit:
    cause = "The parameters had other shapes. Call `init` on parameters like the saved ones."
    short, long = sorted((saved, like), key=len)
    if long[len(long) - len(short) :] == short:
        cause += " For a batch of states, make `like` with `jax.vmap(optimizer.init)`."
    finding = f"it has shape {saved} where `like` has {like}"
    return Misfit(finding, cause, may_be_a_setting=True)


def other_dtype(saved: np.dtype, like: np.dtype) -> Misfit:
    if needs_x64(saved):
        return saved_with_x64(saved)
    cause = "Nothing is cast, so call `init` on parameters of the dtype that the saved run had."
    if like in (np.float64, np.complex128, np.int64):
        cause += " If that ran without `jax_enable_x64`, turn it off here too."
    return Misfit(f"it has dtype {saved} where `like` has {like}", cause)


def needs_x64(dtype: np.dtype) -> bool:
    """Whether JAX, as it is set up now, would narrow an array of `dtype`."""
    return jax.dtypes.canonicalize_dtype(dtype, allow_extended_dtype=True) != dtype


def saved_with_x64(dtype: np.dtype) -> Misfit:
    cause = "It was saved with `jax_enable_x64`. Turn that on before you restore it."
    return Misfit(f"it has dtype {dtype}, which JAX would narrow", cause)


def owner(saved: PyTree) -> type | None:
    """The class of a restored state, if its names leave no doubt which of today's it was."""
    names = contents(saved).keys() - {"version"}
    owners = [cls for cls in STATE_CLASSES if len(names) >= 3 and names <= set(cls._fields)]
    return owners[0] if len(owners) == 1 else None


def _described(node: PyTree) -> str:
    if is_array(node):
        return f"an array of shape {np.shape(node)}"
    if is_leaf(node):
        return f"a {type(node).__name__}"
    names = list(contents(node))
    if not names:
        return "nothing"
    listed = ", ".join(names[:12]) + (", …" if len(names) > 12 else "")
    cls = type(node) if hasattr(node, "_fields") else owner(node)
    return f"the entries ({listed})" if cls is None else f"the fields of {cls.__name__} ({listed})"
