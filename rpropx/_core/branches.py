"""Branches that cost next to nothing while they are not taken, also under `vmap`."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from rpropx._core.varying import varying_like


def either(condition: Array, if_true: Any, if_false: Any) -> Any:
    """One of two trees. Leaves that they share cost nothing."""
    return jax.tree.map(lambda a, b: a if a is b else jnp.where(condition, a, b), if_true, if_false)


def when[Tree](condition: Array, change: Callable[[Tree], Tree], tree: Tree) -> Tree:
    """`change(tree)` if `condition` holds, and otherwise `tree`.

    Under `vmap`, `lax.cond` would compute `change` at every call. This computes it only if some run
    of the batch needs it. `change` should read a large array from its argument: if it also closes
    over it, XLA copies the array at every call.
    """
    any_run, this_run = _any_run_and_this(condition)
    return lax.cond(
        any_run,
        lambda old: optax.tree.where(this_run, change(old), old),
        lambda old: old,
        varying_like(condition, tree),
    )


def when_in_loop[Tree](
    change: Callable[..., Tree], condition: Array, tree: Tree, *inputs: Any
) -> Tree:
    """Like `when`, for `change(tree, *inputs)` on a large `tree`. `change` closes over no array.

    XLA copies an array that passes through a branch untouched, unless the other side updates it in
    place. So this is a loop that runs at most once, whose carry always stays where it is. It has no
    reverse derivative.
    """

    def once(carry: tuple[Array, Tree]) -> tuple[Array, Tree]:
        # Without the barrier, XLA would move what depends only on the inputs out of the loop.
        (pending, old), given = lax.optimization_barrier((carry, inputs))
        return ~pending, varying_like(condition, change(old, *given))

    first = condition, varying_like(condition, tree)
    _, result = lax.while_loop(lambda carry: carry[0], once, first)
    return result


# The same with all derivatives. Their rule keeps `change` alive, and all that it closes over.
when_in_place = jax.custom_jvp(when_in_loop, nondiff_argnums=(0,))


@when_in_place.defjvp
def _as_a_branch(change: Callable[..., Any], primals: Any, tangents: Any) -> Any:
    def branch(condition: Array, tree: Any, *inputs: Any) -> Any:
        return when(condition, lambda old: change(old, *inputs), tree)

    return jax.jvp(branch, primals, tangents)


def when_on_cpu[Tree](condition: Array, change: Callable[[Tree], Tree], tree: Tree) -> Tree:
    """Like `when`, for a `change` that costs only a pass or two over the parameters."""
    return _on_cpu(lambda old: when(condition, change, old), condition, change, tree)


def when_in_loop_on_cpu[Tree](
    change: Callable[..., Tree], condition: Array, tree: Tree, *inputs: Any
) -> Tree:
    """Like `when_in_loop`, for a `change` that is nearly always due."""

    def branch(old: Tree) -> Tree:
        return when_in_loop(change, condition, old, *inputs)

    return _on_cpu(branch, condition, lambda old: change(old, *inputs), tree)


def _on_cpu[Tree](
    branch: Callable[[Tree], Tree], condition: Array, change: Callable[[Tree], Tree], tree: Tree
) -> Tree:
    """`branch(tree)` on a CPU. An accelerator always computes `change`, and then selects.

    There the host would wait for the condition of a branch, and the device would idle meanwhile.
    """
    return lax.platform_dependent(
        varying_like(condition, tree),
        cpu=branch,
        default=lambda old: optax.tree.where(condition, change(old), old),
    )


def in_any_run(condition: Array) -> Array:
    """`condition`, or under `vmap` one answer for the whole batch."""
    any_run, _ = _any_run_and_this(condition)
    return any_run


@jax.custom_batching.custom_vmap
def _any_run_and_this(condition: Array) -> tuple[Array, Array]:
    """Whether any run takes the branch, and whether this one keeps the result if so."""
    return condition, jnp.ones((), bool)


@_any_run_and_this.def_vmap
def _of_batch(size: int, is_batched: Any, conditions: Array) -> Any:
    # The batch may itself be part of a larger one.
    return (in_any_run(conditions.any()), conditions), (False, True)
