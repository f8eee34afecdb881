"""Opening a saved `RunState` when the caller has only the optimizer's state.

The saved run has the parameters' arrays, but may have lost their containers. The optimizer's state
has those containers, in each field that is shaped like the parameters.
"""

from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
import optax

from rpropx._classic.elementwise import RpropState
from rpropx._core.leaves import PyTree, children, dtype_of
from rpropx._minimize.result import RunState, Validated, fresh_state
from rpropx._upgrade import misfit
from rpropx._upgrade.arrays import placed
from rpropx._upgrade.fit import Fit
from rpropx._upgrade.nodes import contents, is_array, is_leaf, unboxed


def is_run(node: PyTree) -> bool:
    return {"current", "best"} <= contents(node).keys()


def upgraded_run(saved: PyTree, opt_state: PyTree, upgraded: Fit) -> RunState:
    """Today's `RunState` from `saved`, whose optimizer's state has to fit `opt_state`."""
    fields = contents(saved)
    if isinstance(opt_state, RpropState) and "prev_updates" in contents(fields.get("opt_state")):
        # `minimize` gives its own `bounds` to a bare optimizer, whose `init` cannot know of them.
        opt_state = opt_state._replace(prev_updates=opt_state.packed)
    with misfit.inside(saved, "opt_state"):
        opt_state = upgraded(fields.get("opt_state"), opt_state)
    guides = [node for node in _nodes(opt_state) if _is_shaped_like(node, fields["current"])]
    with misfit.inside(saved, "current"):
        params = _zeros_like(fields["current"], guides, has_containers=hasattr(saved, "_fields"))
    like = fresh_state(opt_state, params)
    if contents(fields.get("validated")):
        number, count = like.tally.value, like.tally.steps
        like = like._replace(validated=Validated(params, lowest=number, misses=count, due=count))
    return upgraded(fields | {"opt_state": opt_state}, like)


def _nodes(tree: PyTree) -> Iterator[PyTree]:
    yield tree
    for child in contents(tree).values():
        yield from _nodes(child)


def _is_shaped_like(node: PyTree, params: PyTree) -> bool:
    """Whether each array in `node` has the place and the shape of a parameter."""
    node, params = unboxed(node), unboxed(params)
    if is_leaf(node) or is_leaf(params):
        return is_array(node) and is_array(params) and np.shape(node) == np.shape(params)
    mine, theirs = contents(node), contents(params)
    return bool(mine) and all(_is_shaped_like(mine[name], theirs.get(name)) for name in mine)


def _zeros_like(saved: PyTree, guides: list[PyTree], has_containers: bool) -> PyTree:
    """Zeros like the arrays of `saved`, in the containers and on the devices of the guides.

    One guide is not enough, because each group of `optax.partition` masks the others' parameters.
    """
    guides = [guide for guide in guides if jax.tree.leaves(guide)]
    array = unboxed(saved) if guides else saved
    if is_leaf(array):
        zeros = np.zeros(np.shape(array), dtype_of(array))
        if not guides:
            return jnp.asarray(zeros)
        return jax.tree.map(lambda guide: placed(zeros, guide), guides[0])

    found = contents(saved)
    fresh, treedef = children(guides[0] if guides else saved)
    if not (guides or has_containers) and any(name.isdigit() for name in found):
        raise misfit.Misfit(
            "the optimizer's state does not show whether these parameters are a tuple or a list",
            "Pass a `RunState` as `like`, such as `minimize(fun, x0, ..., max_steps=0).state`.",
        )

    def zeros_at(name: str) -> PyTree:
        if name not in found:
            # A guide has a `MaskedNode` here if its group masked an empty node of the parameters.
            blanks = [children(guide)[0].get(name) for guide in guides] or [fresh[name]]
            return next((x for x in blanks if not isinstance(x, optax.MaskedNode)), None)
        return _zeros_like(found[name], [contents(g).get(name) for g in guides], has_containers)

    return treedef.unflatten(map(zeros_at, fresh))
