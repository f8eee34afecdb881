"""The peers on mini-batches. Each knows the length of the run, and gets warm-up and a schedule."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import optax
from optax import contrib

from peers.soap import soap

_WARM_UP = 50
_LONGEST_SOAP_AXIS = 256  # Refreshing a longer basis at every step would take hours.
_ENDS = ("embed", "position", "users", "items", "out")  # Muon's authors leave these to Adam.


class Peer(NamedTuple):
    """`make(rate, weight_decay, steps)` builds it. Its search starts at rates of 10^(rung / 2)."""

    make: Callable
    first_rungs: range = range(-5, -2)
    evaluated: Callable = lambda state, params: params


def _schedule(rate, steps):
    shape = optax.warmup_cosine_decay_schedule(0.0, 1.0, _WARM_UP, steps)
    return lambda count: rate * shape(count + 1)


def _adamw(rate, decay, steps):
    return optax.adamw(_schedule(rate, steps), weight_decay=decay)


def _schedule_free(rate, decay, steps):
    return contrib.schedule_free_adamw(rate, _WARM_UP, weight_decay=decay)


def _prodigy(rate, decay, steps):
    return contrib.prodigy(_schedule(rate, steps), weight_decay=decay, safeguard_warmup=True)


def _muon(rate, decay, steps):
    def as_matrix(path, x):
        if x.ndim < 2 or jax.tree_util.keystr(path, simple=True) in _ENDS:
            return None
        return contrib.MuonDimensionNumbers(tuple(range(x.ndim - 1)), x.ndim - 1)

    # With updates of Adam's typical size, one rate suits both kinds of leaves.
    return contrib.muon(
        _schedule(rate, steps),
        weight_decay=decay,
        adam_weight_decay=decay,
        consistent_rms=0.2,
        muon_weight_dimension_numbers=lambda params: jax.tree.map_with_path(as_matrix, params),
    )


def _soap(rate, decay, steps):
    def labels(params):
        return jax.tree.map(lambda x: int(max(x.shape) > _LONGEST_SOAP_AXIS), params)

    return optax.chain(
        optax.partition({0: soap(-1.0), 1: optax.scale_by_adam()}, labels),
        optax.add_decayed_weights(decay),
        optax.scale_by_learning_rate(_schedule(rate, steps)),
    )


PEERS = {
    "AdamW": Peer(_adamw),
    "schedule-free": Peer(_schedule_free, evaluated=contrib.schedule_free_eval_params),
    "Prodigy": Peer(_prodigy, first_rungs=range(-1, 2)),
    "Muon": Peer(_muon),
    "SOAP": Peer(_soap),
}
