"""`AcceleratedState` from version 1, which had only the limited-memory model, without units."""

import jax
import jax.numpy as jnp
import optax
from jax import Array

from rpropx._accelerated import held
from rpropx._accelerated.blocks import Blocks, flattened
from rpropx._accelerated.dense.model import SIGNS, WAITING, Dense
from rpropx._accelerated.handover import written_out
from rpropx._accelerated.judge import Record
from rpropx._accelerated.limited.model import Limited
from rpropx._accelerated.state import AcceleratedState
from rpropx._core.leaves import Layout
from rpropx._upgrade import misfit
from rpropx._upgrade.fields import Fields, kept
from rpropx._upgrade.fit import fit


def from_1(saved: Fields, like: AcceleratedState) -> AcceleratedState:
    """All that was learned goes into the model that `like` starts with."""
    origins = kept(saved, like, "origins")["origins"]
    fresh, has_started = Record.start(), saved["evaluations"] > 0
    record = fresh._replace(
        accepted_value=saved["accepted_value"],
        evaluations=saved["evaluations"],
        rejections=saved["rejections"],
        returns=jnp.where(has_started, 0, fresh.returns),
    )
    # What version 1 did not have starts as zeros, so that `like` may be abstract.
    state = jax.tree.map(jnp.zeros_like, like)._replace(
        origins=origins, record=record, version=like.version
    )
    parts = Layout(origins).parts
    if not parts:
        return state

    model, blocks = saved["model"], Blocks(parts)
    params = blocks.gather(parts)
    template = like.limited
    if template is None:  # A dense model takes in any number of pairs.
        template = Limited.start(params, blocks, memory=len(model["memory"]["inverse"]))
    with misfit.inside(like, "limited"):
        limited = Limited(
            units=[jnp.ones_like(block) for block in params],
            is_uneven=jnp.zeros((), jnp.int32),
            grad_unit=model["grad_unit"],
            steepest=jnp.zeros_like(template.steepest),
            preconditioners=fit(model["preconditioners"], template.preconditioners),
            log_gain=model["log_gain"],
            memory=fit(model["memory"], template.memory),
            length=saved["length"],
            next_refresh=saved["next_refresh"],
        )
    grads = [limited.grad_unit * block for block in fit(model["gradient"], like.grads)]
    # The bounds are not known here. A coordinate that they held shows itself by not having moved.
    plan = jnp.where(has_started, held.MOVING, held.FREE)
    state = state._replace(grads=grads, plans=optax.tree.full_like(like.plans, plan))

    # A state that was saved before its first step has only its step sizes, and becomes a new one.
    sizes = limited.step_sizes
    if like.limited is None:
        unstarted = Dense.start(flattened(sizes), SIGNS)
        dense = optax.tree.where(has_started, _same_model(limited, params), unstarted)
        return state._replace(dense=dense)
    unstarted_limited = Limited.start(sizes, blocks, memory=len(limited.memory.inverse))
    return state._replace(
        limited=optax.tree.where(has_started, limited, unstarted_limited),
        dense=None if like.dense is None else Dense.start(flattened(sizes), WAITING),
    )


def _same_model(limited: Limited, params: list[Array]) -> Dense:
    """`limited` as a dense model, without the headroom that a hand-over adds.

    That is meant for long runs of many parameters. On a small fit it only makes trials too long.
    """
    dense = written_out(limited, params)
    return dense._replace(
        factor=jnp.exp(dense.log_share / 2) * dense.factor,
        log_share=jnp.zeros_like(dense.log_share),
    )
