"""Exact full-batch steps on data that does not fit in memory at once."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.typing import ArrayLike

from rpropx._core import checks
from rpropx._core.branches import when
from rpropx._core.leaves import PyTree, is_none, trainable_zeros
from rpropx._core.precision import cast, widen
from rpropx._core.settings import check_not_narrowed
from rpropx._core.sharding import on_mesh_of
from rpropx._core.varying import varying_like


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
        optimizer: Any Optax transformation but a line search, which would need the whole loss.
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
        zero = varying_like(params, jnp.zeros((), float))
        state = AccumulateState(
            inner_state=inner.init(params),
            mean_grads=jax.tree.map(widen, trainable_zeros(params)),
            mean_value=zero,
            total_weight=jnp.zeros_like(zero),
            chunk=jnp.zeros((), jnp.int32),
        )
        return on_mesh_of(params, state)

    @jax.jit
    def compiled_update(
        grads: PyTree, state: AccumulateState, value: Any, weight: Any, others: Any
    ) -> tuple[PyTree, AccumulateState]:
        params, extra = _opened(others)
        state = _add_chunk(state, grads=grads, value=value, weight=weight)

        def finish_pass() -> tuple[PyTree, AccumulateState]:
            mean_grads = jax.tree.map(_like_gradient, state.mean_grads, grads, is_leaf=is_none)
            of_pass = {} if value is None else {"value": state.mean_value}
            if "grad" in extra:
                of_pass["grad"] = mean_grads
            updates, inner_state = inner.update(
                mean_grads, state.inner_state, params, **extra | of_pass
            )
            return updates, _new_pass(state, inner_state)

        updates, _ = finished = jax.eval_shape(finish_pass)
        waiting = jax.tree.map(varying_like, finished, (optax.tree.zeros_like(updates), state))
        return when(state.chunk == num_chunks, lambda _: finish_pass(), waiting)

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
        if "value_fn" in extra:
            extra["value_fn"] = _no_value_fn
        check_not_narrowed(state)
        return compiled_update(updates, state, value, weight, _for_jit((params, extra)))

    return optax.GradientTransformationExtraArgs(init, update)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Static:
    """A leaf that `jit` cannot trace, such as an activation function in an Equinox model."""

    leaf: Any


def _for_jit(tree: PyTree) -> PyTree:
    def is_traced(leaf: Any) -> bool:
        return hasattr(leaf, "dtype") or type(leaf) in (int, float, complex)

    return jax.tree.map(lambda leaf: leaf if is_traced(leaf) else _Static(leaf), tree)


def _opened(tree: PyTree) -> PyTree:
    """The inverse of `_for_jit`."""
    return jax.tree.map(
        lambda node: node.leaf if isinstance(node, _Static) else node,
        tree,
        is_leaf=lambda node: isinstance(node, _Static),
    )


def _no_value_fn(*_: Any, **__: Any) -> Any:
    raise ValueError(
        "The optimizer inside `accumulate` called `value_fn`, which may see only the last chunk. "
        "For a line search, make one loss of all the data with `rpropx.chunked`."
    )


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
