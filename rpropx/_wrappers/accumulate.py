"""Exact full-batch steps on data that does not fit in memory at once."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax
from jax.typing import ArrayLike

from rpropx._core import checks
from rpropx._core.leaves import PyTree, is_none, trainable_zeros
from rpropx._core.precision import cast, widen


class AccumulateState(NamedTuple):
    """State of `accumulate`.

    Attributes:
        inner_state: The state of the wrapped optimizer.
        mean_grads: The weighted mean of this pass's gradients so far, in at least float32.
        mean_value: Likewise of its losses.
        total_weight: The sum of its weights.
        chunk: The number of its chunks so far. It is 0 just after the parameters moved.
    """

    inner_state: Any
    mean_grads: PyTree
    mean_value: Array
    total_weight: Array
    chunk: Array


def accumulate(
    optimizer: optax.GradientTransformation, num_chunks: int
) -> optax.GradientTransformationExtraArgs:
    """Average losses and gradients over `num_chunks` calls, and then update once.

    Unlike `optax.MultiSteps`, it averages the loss too and weighs each chunk by its size, so the
    steps are exactly those of one batch. Updates are zero until a pass is complete.

    `update` takes each chunk's mean gradient, its mean loss as `value=`, and its number of rows as
    `weight=`. The weight is required, so that a shorter last chunk cannot count too much unnoticed.

    Args:
        optimizer: Any Optax transformation that needs no `value_fn`.
        num_chunks: The number of chunks in one pass over the data.

    Examples:
        >>> import jax, jax.numpy as jnp, rpropx
        >>> optimizer, x = rpropx.accumulate(rpropx.irprop_plus(0.25), 2), jnp.array(0.0)
        >>> state = optimizer.init(x)
        >>> for rows in [jnp.array([1.0, 1.0, 1.0]), jnp.array([-2.0])]:
        ...     value, grad = jax.value_and_grad(lambda x: ((x - rows) ** 2).mean())(x)
        ...     update, state = optimizer.update(grad, state, x, value=value, weight=len(rows))
        ...     print(update)
        0.0
        0.25
    """
    num_chunks = checks.count("num_chunks", num_chunks, at_least=1)
    inner = optax.with_extra_args_support(optimizer)

    def init(params: PyTree) -> AccumulateState:
        return AccumulateState(
            inner_state=inner.init(params),
            mean_grads=jax.tree.map(widen, trainable_zeros(params)),
            mean_value=jnp.zeros((), float),
            total_weight=jnp.zeros((), float),
            chunk=jnp.zeros((), jnp.int32),
        )

    @jax.jit
    def compiled_update(
        grads: PyTree, state: AccumulateState, params: PyTree, value: Any, weight: Any, extra: Any
    ) -> tuple[PyTree, AccumulateState]:
        state = _add_chunk(state, grads=grads, value=value, weight=weight)

        def finish_pass() -> tuple[PyTree, AccumulateState]:
            mean_grads = jax.tree.map(_like_gradient, state.mean_grads, grads, is_leaf=is_none)
            loss = {} if value is None else {"value": state.mean_value}
            updates, inner_state = inner.update(
                mean_grads, state.inner_state, params, **loss, **extra
            )
            return updates, _new_pass(state, inner_state)

        def wait() -> tuple[PyTree, AccumulateState]:
            updates, _ = jax.eval_shape(finish_pass)
            return optax.tree.zeros_like(updates), state

        return lax.cond(state.chunk == num_chunks, finish_pass, wait)

    def update(
        updates: PyTree,
        state: AccumulateState,
        params: PyTree = None,
        *,
        value: ArrayLike | None = None,
        weight: ArrayLike | None = None,
        **extra: Any,
    ) -> tuple[PyTree, AccumulateState]:
        fix = "Pass the chunk's number of rows, as in `update(..., weight=len(chunk))`."
        if weight is None:
            raise ValueError(f"`accumulate` needs each chunk's `weight`, but got none. {fix}")
        weight = checks.non_negative("weight", weight, fix=fix)
        value = value if value is None else checks.loss_value("accumulate", value)
        return compiled_update(updates, state, params, value, weight, extra)

    return optax.GradientTransformationExtraArgs(init, update)


def _add_chunk(
    state: AccumulateState, *, grads: PyTree, value: Any, weight: Any
) -> AccumulateState:
    """Move the means towards one chunk. A mean stays in range where a sum might overflow."""
    weight = cast(weight, state.total_weight.dtype)
    total_weight = state.total_weight + weight

    def updated(mean: Array | None, new: Any) -> Any:
        if mean is None or new is None:
            return mean
        share = cast(weight / jnp.where(total_weight > 0, total_weight, 1), mean.dtype)
        # A chunk without rows has the mean NaN, which a share of 0 would not remove.
        return jnp.where(weight > 0, (1 - share) * mean + share * cast(new, mean.dtype), mean)

    return state._replace(
        mean_grads=jax.tree.map(updated, state.mean_grads, grads, is_leaf=is_none),
        mean_value=updated(state.mean_value, value),
        total_weight=total_weight,
        chunk=state.chunk + 1,
    )


def _like_gradient(mean: Array | None, grad: Any) -> Any:
    """`mean` in the dtype of `grad`. An untrainable leaf has no mean, and passes `grad` on."""
    return grad if mean is None else mean.astype(grad.dtype)


def _new_pass(state: AccumulateState, inner_state: Any) -> AccumulateState:
    """A state like `state` that has seen no chunk yet."""
    return AccumulateState(
        inner_state=inner_state,
        mean_grads=optax.tree.zeros_like(state.mean_grads),
        mean_value=jnp.zeros_like(state.mean_value),
        total_weight=jnp.zeros_like(state.total_weight),
        chunk=jnp.zeros_like(state.chunk),
    )
