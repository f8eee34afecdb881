"""`AcceleratedState` from version 1, which had only the limited-memory model, without units."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from rpropx._accelerated import held
from rpropx._accelerated.blocks import Blocks, flattened
from rpropx._accelerated.dense.model import SIGNS, WAITING, Dense
from rpropx._accelerated.handover import written_out
from rpropx._accelerated.judge import Record
from rpropx._accelerated.limited import storage
from rpropx._accelerated.limited.model import Limited
from rpropx._accelerated.limited.preconditioner import Bases, Preconditioner
from rpropx._accelerated.limited.secant import Memory, Ring
from rpropx._accelerated.state import AcceleratedState
from rpropx._core.leaves import Layout, PyTree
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
    layout = Layout(origins)
    parts = layout.parts
    if not parts:
        return state

    model, blocks = saved["model"], Blocks(parts)
    has_limited = storage.is_in_use(like.limited)
    # A dense model takes in any number of pairs.
    like_pairs = len(like.limited.memory.steps)
    pairs = like_pairs if has_limited else len(model["memory"]["inverse"])
    fresh_model = storage.opened(storage.start(layout, parts, pairs=pairs), layout, blocks)
    with misfit.inside(like, "limited"):
        limited, gradient = _limited(saved, fresh_model, blocks)
    grads = blocks.scatter([limited.grad_unit * block for block in gradient])
    # The bounds are not known here. A coordinate that they held shows itself by not having moved.
    plan = jnp.where(has_started, held.MOVING, held.FREE)
    plans = (jnp.full_like(part, plan, jnp.int8) for part in parts)
    state = state._replace(grads=layout.join(grads), plans=layout.join(plans))

    # A state that was saved before its first step has only its step sizes, and becomes a new one.
    sizes = limited.step_sizes
    unstarted = storage.start(
        layout, blocks.scatter(sizes), pairs=like_pairs, is_placeholder=not has_limited
    )
    if not has_limited:
        learned = _same_model(limited, blocks.gather(parts))
        dense = optax.tree.where(has_started, learned, Dense.start(flattened(sizes), SIGNS))
        return state._replace(limited=unstarted, dense=dense)
    return state._replace(
        limited=optax.tree.where(has_started, storage.stored(limited, layout, blocks), unstarted),
        dense=Dense.start(flattened(sizes), WAITING) if like.dense.is_in_use else state.dense,
    )


class _Member(NamedTuple):
    """The preconditioner of one member of a block, which version 1 kept apart from the others."""

    bases: Bases
    sizes: Array
    squares: Array
    gradient: Array


def _limited(saved: Fields, fresh: Limited, blocks: Blocks) -> tuple[Limited, list[Array]]:
    """The saved model, and the gradient in its units, both in today's blocks."""
    model, memory = saved["model"], fresh.memory
    # Version 1 had one block for each member, in the order of the parts and then the joined one.
    groups = [*blocks.groups, [len(blocks.part_shapes)]][: len(blocks.shapes)]
    order = sorted(index for group in groups for index in group)

    def apart(per_block: list[PyTree]) -> list[PyTree]:
        member = {
            index: block if len(group) == 1 else jax.tree.map(lambda stack: stack[0], block)
            for group, block in zip(groups, per_block)
            for index in group
        }
        return [member[index] for index in order]

    def stacked(per_member: list[PyTree]) -> list[PyTree]:
        member = dict(zip(order, per_member))
        return [
            jax.tree.map(lambda *x: jnp.stack(x) if len(x) > 1 else x[0], *map(member.get, group))
            for group in groups
        ]

    def as_ring(per_member: list[Array]) -> Ring:
        """Each member had one array, whose first axis counted the slots."""
        return [stacked(list(slot)) for slot in zip(*per_member)]

    members = apart(list(map(_Member._make, zip(*fresh.preconditioner))))
    members = stacked(fit(model["preconditioners"], members))
    slots = [jnp.stack([member] * len(memory.steps)) for member in apart(fresh.units)]
    pairs = fit(model["memory"], memory._asdict() | {"steps": slots, "differences": slots})
    pairs |= {name: as_ring(pairs[name]) for name in ("steps", "differences")}
    return fresh._replace(
        units=optax.tree.ones_like(fresh.units),
        grad_unit=model["grad_unit"],
        preconditioner=Preconditioner._make(map(list, zip(*members))),
        log_gain=model["log_gain"],
        memory=Memory(**pairs),
        length=saved["length"],
        next_refresh=saved["next_refresh"],
    ), stacked(fit(model["gradient"], apart(fresh.units)))


def _same_model(limited: Limited, params: list[Array]) -> Dense:
    """`limited` as a dense model, without the headroom that a hand-over adds.

    That is meant for long runs of many parameters. On a small fit it only makes trials too long.
    """
    dense = written_out(limited, params)
    return dense._replace(
        factor=jnp.exp(dense.log_share / 2) * dense.factor,
        log_share=jnp.zeros_like(dense.log_share),
    )
