"""Pickles name only public classes, and outlive changes of the private ones."""

import copy
import io
import pickle
import pickletools

import chex
import jax
import jax.numpy as jnp
import pytest
from support import OPTIMIZERS, bowl, start

import rpropx
from rpropx._upgrade import pickles

QUICK_COMPILE = True


@pytest.fixture(scope="module")
def everything():
    params = {"w": jnp.ones((40, 4)), "b": jnp.ones(4)}
    states = [make().init(x) for make in OPTIMIZERS.values() for x in (params, start())]
    optimizer = rpropx.accumulate(rpropx.accelerated_rprop(), 2)
    result = rpropx.minimize(bowl, 1.0, optimizer=rpropx.irprop_plus(), max_steps=2, history=True)
    return [*states, optimizer.init(params), result]


@pytest.mark.parametrize("protocol", [2, pickle.HIGHEST_PROTOCOL])
def test_only_public_classes_are_named(everything, protocol):
    everything = [*everything, rpropx.Uncertainty(*[jnp.zeros(())] * 6)]
    data = pickle.dumps([everything, rpropx.Status.CONVERGED], protocol)
    texts = [text for _, text, _ in pickletools.genops(data) if isinstance(text, str)]
    assert {text.split()[0] for text in texts if text.startswith("rpropx")} == {"rpropx"}

    names = set()

    class Watcher(pickle.Unpickler):
        def find_class(self, module, name):
            names.update([name] if module == "rpropx" else [])
            return super().find_class(module, name)

    loaded, status = Watcher(io.BytesIO(data)).load()
    assert names == {name for name in rpropx.__all__ if isinstance(getattr(rpropx, name), type)}
    assert status is rpropx.Status.CONVERGED
    assert jax.tree.structure(loaded) == jax.tree.structure(everything)
    chex.assert_trees_all_equal(loaded, everything)


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy])
def test_copies(everything, duplicate):
    for original in everything:
        assert jax.tree.structure(duplicate(original)) == jax.tree.structure(original)
        chex.assert_trees_all_equal(duplicate(original), original)


def test_a_pickle_opens_after_its_classes_have_changed(everything, monkeypatch):
    data = pickle.dumps(everything)
    monkeypatch.setattr(pickles, "_CLASSES", {})
    loaded = pickle.loads(data)
    assert all(type(state) is dict for state in loaded)
    chex.assert_trees_all_equal(rpropx.upgrade(loaded, everything), everything)
