"""Finding an rpropx state inside the state of any chain or wrapper."""

from typing import Any

import jax
import optax

from rpropx._accelerated.state import AcceleratedState
from rpropx._classic.adpbp.state import AdpBPState
from rpropx._classic.elementwise import RpropState
from rpropx._classic.full_backtracking import FullBacktrackingState
from rpropx._core.leaves import PyTree
from rpropx._minibatch.state import MinibatchState

STATES = (RpropState, FullBacktrackingState, AdpBPState, AcceleratedState, MinibatchState)


def find_states(opt_state: PyTree) -> list[Any]:
    return nodes_of(STATES, opt_state)


def nodes_of(kinds: type | tuple[type, ...], tree: PyTree) -> list[Any]:
    """The outermost nodes of `tree` that are of one of these classes."""
    nodes = jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, kinds))
    return [node for node in nodes if isinstance(node, kinds)]


def step_sizes(opt_state: PyTree) -> PyTree:
    """The current step sizes, shaped like the parameters, from inside any chain or wrapper state.

    A complex parameter has complex step sizes, one for each part, and a leaf that cannot be trained
    has `None`. The groups of `optax.partition` are merged into one tree, in which a leaf that no
    rpropx optimizer trains is an `optax.MaskedNode`.

    Examples:
        >>> import jax.numpy as jnp, optax, rpropx
        >>> optimizer = optax.chain(optax.clip(1.0), rpropx.irprop_plus(0.25))
        >>> rpropx.step_sizes(optimizer.init({"w": jnp.zeros(2)}))
        {'w': Array([0.25, 0.25], dtype=float32)}
    """
    trees = [state.step_sizes for state in find_states(opt_state)]
    if not trees:
        raise ValueError(
            f"`opt_state` holds no rpropx state: got a {type(opt_state).__name__}. Pass what "
            "`init` or `update` returned, for an optimizer that contains one of rpropx's."
        )

    def is_masked(node: Any) -> bool:
        return isinstance(node, optax.MaskedNode)

    def merge(*nodes: Any) -> Any:
        owners = [node for node in nodes if not is_masked(node)]
        if len(owners) <= 1:
            return owners[0] if owners else nodes[0]
        if jax.tree_util.all_leaves(owners):
            raise ValueError(
                "`opt_state` holds several rpropx optimizers for the same parameter. Pass the "
                "part of the state that belongs to one of them."
            )
        return jax.tree.map(merge, *owners, is_leaf=lambda node: node is not owners[0])

    return merge(*trees)
