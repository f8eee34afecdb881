"""One update inside `shard_map`, where a rule sees only this device's arrays.

Along each axis of the mesh, the types of those arrays show which of three things is meant.

    the gradients    the loss     the devices hold
    do not vary                   copies of one run, each with a share of the data
    vary             varies       a run each
    vary             does not     shards of one run's parameters

Without a loss, the state's counters stand in for it. A rule that treats each coordinate alone works
on shards as they are. Any other gets the whole parameters, and so takes the steps of one device.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from rpropx._core.bounds import spread_bounds
from rpropx._core.leaves import PyTree, is_none, is_trainable
from rpropx._core.rule import Rule
from rpropx._core.settings import fits_settings
from rpropx._core.varying import (
    Axes,
    in_mesh_order,
    manual_axes,
    varying_axes,
    varying_like,
    varying_over,
)

_MOST_GUESSES = 64  # Each guess at the whole shapes traces `init` once.


class Call(NamedTuple):
    """The arguments of one update."""

    rule: Rule
    grads: PyTree
    state: Any
    params: PyTree
    value: Any


type Update = Callable[[Call], tuple[PyTree, Any]]


def prepared(rule: Rule, state: Any, params: PyTree) -> Any:
    """A fresh `state`, typed so that a loop can carry it through a run on each device."""
    if not manual_axes() or (rule.is_local and not rule.needs_value):
        return state
    axes = varying_axes((params, rule))
    state = varying_over(varying_axes(rule), state)
    return _map_state(rule, state, others=lambda leaf: varying_over(axes, leaf))


def across_devices(update: Update, call: Call) -> tuple[PyTree, Any]:
    """`update(call)`, for whatever the devices of a surrounding `shard_map` hold."""
    trainable = [grad for grad in jax.tree.leaves(call.grads) if is_trainable(grad)]
    if not manual_axes() or not trainable:
        return update(call)
    apart = frozenset.intersection(*map(varying_axes, trainable))
    if call.value is not None and (shared := varying_axes(call.value) - apart):
        # JAX has summed a gradient over these devices, and all must decide by the same loss.
        call = call._replace(value=lax.pmean(call.value, in_mesh_order(shared)))
    updates, state = (_alone if call.rule.is_local else _together)(update, call, apart)
    return updates, jax.tree.map(varying_like, call.state, state)


def _alone(update: Update, call: Call, apart: Axes) -> tuple[PyTree, Any]:
    """The update of a local rule. A parameter that the devices share must stay shared."""
    shared = varying_axes(call.grads) - apart
    agreed = functools.partial(_of_first_device, shared)
    return update(call._replace(state=_map_state(call.rule, call.state, others=agreed)))


def _together(update: Update, call: Call, apart: Axes) -> tuple[PyTree, Any]:
    """The update of a rule that looks at all parameters. Each gradient varies over `apart`."""
    rule, layout = call.rule, call.rule.layout(call.state)
    counters = _map_state(rule, call.state, each=lambda _: None)
    runs = apart & varying_axes(counters if call.value is None else call.value)
    # Without `check_vma` even a constant varies, and each device counts as a run.
    if rule.uses_value and call.value is None and runs - varying_axes(()):
        raise ValueError(
            f"Inside `shard_map`, `{rule.name}` cannot tell whether the devices hold a run each or "
            "shards of one run's parameters. Pass the loss as `value=`, which shows that."
        )
    split = varying_axes(layout.leaves) - runs
    if split:
        is_of_shard = fits_settings(rule, call.state)
        guesses = _possible_cuts(layout.leaves, split)
        for cuts in itertools.islice(guesses, 1 if is_of_shard else _MOST_GUESSES):
            tree = layout.treedef.unflatten(cuts)
            whole = jax.eval_shape(functools.partial(_whole_state, call, tree, split))
            if fits_settings(rule, whole):
                return _on_whole(update, call, tree, split)
        # A model for each shard would not converge where the shards are coupled.
        if not (is_of_shard and split <= apart and call.value is None):
            raise ValueError(
                f"Inside `shard_map`, `{rule.name}` got shards of the parameters, and a state "
                "that it cannot match to the whole ones. Call `init` on the whole parameters, "
                "outside `shard_map`, and take the state's specs from `optax.tree.map_params`. Or "
                "keep only the loss inside `shard_map`, and call `update` on the sharded arrays."
            )
    grads, state, params, value = varying_like(
        call, (call.grads, call.state, call.params, call.value)
    )
    return update(Call(rule=rule, grads=grads, state=state, params=params, value=value))


@dataclasses.dataclass(frozen=True)
class _Cut:
    """How one parameter is sharded: its shape here, and the dimension that each axis divides."""

    shape: tuple[int, ...]
    dimensions: dict[Any, int]

    def whole(self, shard: Array) -> Array:
        """The array of which this device has `shard`. A sum does not vary, but a gather would."""
        x = jnp.broadcast_to(shard, self.shape)
        for axis, dimension in self.dimensions.items():
            x = jnp.atleast_1d(x)
            zeros = jnp.zeros_like(jnp.concatenate([x] * lax.axis_size(axis), dimension))
            start = lax.axis_index(axis) * x.shape[dimension]
            x = lax.psum(lax.dynamic_update_slice_in_dim(zeros, x, start, dimension), axis)
        return x

    def shard(self, whole: Array) -> Array:
        """The inverse of `whole`."""
        for axis, dimension in reversed(self.dimensions.items()):
            length = whole.shape[dimension] // lax.axis_size(axis)
            whole = lax.dynamic_slice_in_dim(
                whole, lax.axis_index(axis) * length, length, dimension
            )
        return whole.reshape(self.shape)


def _possible_cuts(leaves: list[Any], split: Axes) -> Iterator[list[_Cut | None]]:
    """Ways in which the parameters may have been sharded, the most usual ones first.

    No type says which dimension an axis divides. The rest of the state has shapes that follow from
    the whole parameters, and any way that gives those shapes at most reorders the entries.
    """
    axes = [in_mesh_order(varying_axes(leaf) & split) for leaf in leaves]
    kinds = list(dict.fromkeys((x.shape, own) for x, own in zip(leaves, axes) if x is not None))

    def ways(shape: tuple[int, ...], own: tuple[Any, ...]) -> list[_Cut]:
        choices = itertools.product(range(max(len(shape), 1)), repeat=len(own))
        spread_first = sorted(choices, key=lambda choice: -len(set(choice)))
        return [_Cut(shape, dict(zip(own, choice))) for choice in spread_first]

    options = [ways(*kind) for kind in kinds]
    all_last = [max(cuts, key=lambda cut: sum(set(cut.dimensions.values()))) for cuts in options]
    mixed = itertools.product(*options)
    for chosen in itertools.chain([next(mixed), all_last], mixed):
        by_kind = dict(zip(kinds, chosen))
        yield [None if x is None else by_kind[x.shape, own] for x, own in zip(leaves, axes)]


def _on_whole(update: Update, call: Call, cuts: PyTree, split: Axes) -> tuple[PyTree, Any]:
    """Make the update of the whole parameters on each device, and keep this device's shard."""

    def each(method: Callable[[_Cut, Array], Array], tree: PyTree) -> PyTree:
        def apply(cut: _Cut | None, x: Any) -> Any:
            return x if cut is None or x is None else method(cut, x)

        return None if tree is None else jax.tree.map(apply, cuts, tree, is_leaf=is_none)

    rule = call.rule
    if rule.bounds is not None:
        lower, upper = spread_bounds(rule.bounds, call.params)
        rule = dataclasses.replace(rule, bounds=(each(_Cut.whole, lower), each(_Cut.whole, upper)))
    grads, params = each(_Cut.whole, call.grads), each(_Cut.whole, call.params)
    runs = varying_axes((grads, call.value))
    state = varying_over(runs, _whole_state(call, cuts, split))
    updates, state = update(call._replace(rule=rule, grads=grads, state=state, params=params))
    shards = _map_state(call.rule, state, cuts, each=lambda x, cut: cut.shard(x))
    return each(_Cut.shard, updates), shards


def _whole_state(call: Call, cuts: PyTree, split: Axes) -> Any:
    agreed = functools.partial(_of_first_device, split)
    return _map_state(call.rule, call.state, cuts, each=lambda x, cut: cut.whole(x), others=agreed)


def _of_first_device(axes: Axes, x: Array) -> Array:
    """After an `init` inside `shard_map`, the devices agree on `x` although its type varies."""
    names = in_mesh_order(varying_axes(x) & axes)
    return lax.psum(jnp.where(lax.axis_index(names) == 0, x, 0), names) if names else x


def _map_state(
    rule: Rule,
    state: Any,
    *like_params: PyTree,
    each: Callable[..., Any] = lambda leaf: leaf,
    others: Callable[[Array], Any] = lambda leaf: leaf,
) -> Any:
    """Apply `each` to the arrays that are shaped like a parameter, and `others` to the rest."""
    return optax.tree.map_params(
        rule.first_state,
        each,
        state,
        *like_params,
        transform_non_params=lambda tree: jax.tree.map(others, tree),
    )
