"""`accelerated_rprop` as users call it."""

import numpy as np
import optax

from rpropx._accelerated.rule import Accelerated
from rpropx._core import checks
from rpropx._core.bounds import Bounds, check_bounds
from rpropx._core.leaves import PyTree
from rpropx._core.optimizer import Optimizer

_LEARNING_RATE = 0.01  # for the problems that take no units from their start point


def accelerated_rprop(
    learning_rate: PyTree = None,
    *,
    memory: int | None = None,
    dense: bool | None = None,
    bounds: Bounds | None = None,
) -> optax.GradientTransformationExtraArgs:
    """Rprop with a learned model of the curvature. Needs `params`, and does best with `value=`.

    On a small fit, sign steps find each parameter's scale, and a dense quasi-Newton model goes on
    from there, so the parameters may be in any units. On a larger problem the sign rule adapts step
    sizes along learned directions, and a few secant pairs correct them. In a long run of up to
    2,500 parameters, that model then hands over to the dense one.

    There is no line search: each update costs one evaluation of the loss and gradient, and a trial
    that raises the loss is undone. So the current parameters are a trial; `minimize` returns the
    best point. Where `value` is missing, changes between calls, or is not the loss that the
    gradient belongs to, trials are judged by the gradient. In a chain, a scale or a clip may
    follow it. To regularize, weight decay goes before it, where it is part of the gradient.

    For full batches only: it compares gradients between calls. For mini-batches use
    `minibatch_rprop`; docs/choosing.md compares the optimizers.

    Args:
        learning_rate: The longest first step of each parameter: a number, or a pytree like the
            parameters. `None` takes it from the start point where the run opens with sign steps,
            and is otherwise 0.01.
        memory: The number of secant pairs kept, at 8 bytes per float32 parameter each. `None` is 5.
            A given number also leaves out the dense model, unless `dense=True` asks for it to take
            over later. Under `optax.inject_hyperparams`, name it in `static_args`.
        dense: Whether to keep a matrix of n² numbers for n parameters. `None` decides by their
            number, and `True` uses it from the start, for up to 2 GiB.
        bounds: `(lower, upper)`, each a number, array, pytree or `None`.

    Examples:
        >>> import jax, jax.numpy as jnp, optax, rpropx
        >>> def loss(x):
        ...     return (x[0] + x[1] - 2) ** 2 + 1000 * (x[0] - x[1]) ** 2
        >>> optimizer, x = rpropx.accelerated_rprop(), jnp.array([-1.0, 0.0])
        >>> state = optimizer.init(x)
        >>> for _ in range(30):
        ...     value, grad = jax.value_and_grad(loss)(x)
        ...     update, state = optimizer.update(grad, state, x, value=value)
        ...     x = optax.apply_updates(x, update)
        >>> print(f"{x[0]:.4f} {x[1]:.4f}")
        1.0000 1.0000

    References:
        docs/accelerated.md has the algorithm, what it borrows, and where it loses.
    """
    if not (dense is None or isinstance(dense, bool | np.bool_)):
        raise ValueError(
            f"`dense` must be True, False or None, but got {dense!r}. It sets array sizes, so mark "
            "it static under `jit`."
        )
    rule = Accelerated(
        name="accelerated_rprop",
        needs_value=False,
        learning_rate=checks.learning_rate(
            _LEARNING_RATE if learning_rate is None else learning_rate
        ),
        finds_units=learning_rate is None,
        bounds=check_bounds(bounds),
        memory=None if memory is None else checks.count("memory", memory, at_least=1),
        dense=None if dense is None else bool(dense),
    )
    return Optimizer.of(rule)
