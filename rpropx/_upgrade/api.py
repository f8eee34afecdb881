"""`upgrade` as users call it."""

import optax

from rpropx._classic.elementwise import RpropState
from rpropx._core.leaves import PyTree
from rpropx._upgrade import classic, misfit, runs, versions
from rpropx._upgrade.fit import fit_node
from rpropx._upgrade.migrations import current_version


def upgrade(saved: PyTree, like: PyTree) -> PyTree:
    """Today's state, with everything that a state saved by any release had learned.

    The result has the containers and the shardings of `like`, and the arrays of `saved`. A state
    of today's layout keeps every bit. Call it outside `jit`.

    Args:
        saved: An optimizer's state or a `RunState`, or any tree around one, such as
            `(params, state)` or a `TrainState`. It may be the object itself, or what Orbax or
            `flax.serialization.msgpack_restore` returns without a target.
        like: The same tree as today's code builds it: `optimizer.init(params)`, with any chain or
            wrapper. For a `RunState`, the state of its optimizer is enough. It may be abstract.

    Raises:
        ValueError: If `saved` belongs to other shapes, dtypes, settings or another optimizer, or
            to a newer release. Nothing is cast or dropped.

    Examples:
        >>> import jax.numpy as jnp, rpropx
        >>> optimizer, x = rpropx.irprop_minus(0.25, eta_plus=1.5), jnp.zeros(2)
        >>> state = optimizer.init(x)
        >>> for grad in [jnp.array([1.0, 1.0]), jnp.array([1.0, -1.0])]:
        ...     _, state = optimizer.update(grad, state)
        >>> saved = state._asdict()  # A checkpoint has the names, but not the class.
        >>> rpropx.upgrade(saved, optimizer.init(x)).step_sizes
        Array([0.375, 0.125], dtype=float32)

    References:
        docs/checkpoints.md has a recipe for each format.
    """
    if isinstance(like, optax.GradientTransformation | optax.MultiSteps):
        raise TypeError("`like` must be a state, but got an optimizer. Pass its `init(params)`.")
    if isinstance(saved, str | bytes) or hasattr(saved, "__fspath__"):
        raise TypeError(
            f"`saved` must be a restored tree, but got a {type(saved).__name__}. Read it first, "
            "with Orbax, `flax.serialization.msgpack_restore` or `pickle`."
        )
    try:
        return _upgraded(saved, like)
    except misfit.Misfit as error:
        raise ValueError(str(error)) from None


def _upgraded(saved: PyTree, like: PyTree) -> PyTree:
    if runs.is_run(saved) and not runs.is_run(like):
        return runs.upgraded_run(saved, like, _upgraded)
    if isinstance(like, misfit.STATE_CLASSES):
        version = versions.saved_version(saved, like)
        if version < current_version(type(like)):
            return versions.migrated(saved, like, version, _upgraded)
    if isinstance(like, RpropState):
        saved = classic.marked(saved, like)
    return fit_node(saved, like, _upgraded)
