"""What each hint in `rpropx._core.xla` buys, read from the program that XLA compiles for a CPU.

Each test also compiles the update without the hint. If that half fails, XLA no longer needs it.
"""

import functools
import importlib
import re

import jax
import jax.numpy as jnp
import pytest
from support import slow

import rpropx
from rpropx._core import xla

pytestmark = pytest.mark.usefixtures("cpu_devices")

SIZE = 100_003
MODULES = [
    "rpropx._classic.elementwise",
    "rpropx._classic.full_backtracking",
    "rpropx._classic.adpbp.rules",
    "rpropx._classic.adpbp.step",
]


def compile_update(name):
    """One update of a float32 vector, with the parameters and the state donated."""
    optimizer, x = getattr(rpropx, name)(), jax.ShapeDtypeStruct((SIZE,), jnp.float32)

    def step(x, state, grad, value):
        update, state = optimizer.update(grad, state, x, value=value)
        return x + update, state

    state = jax.eval_shape(optimizer.init, x)
    return jax.jit(step, donate_argnums=(0, 1)).lower(x, state, x, 1.0).compile()


def compile_without(hint, name):
    """`compile_update`, with the identity in place of `hint`."""
    with pytest.MonkeyPatch.context() as patch:
        for module in map(importlib.import_module, MODULES):
            patch.setattr(module, hint, lambda x, *_: x, raising=False)
        jax.clear_caches()  # The rules' inner `jit`s remember their traces.
        try:
            return compile_update(name)
        finally:
            jax.clear_caches()


def array_copies(compiled):
    return len(re.findall(rf"= f32\[{SIZE}\]\S* copy\(", compiled.as_text()))


def loops_that_read_a_float_scalar(compiled):
    """The fusions outside branches that write a float per parameter, and read a float scalar."""
    text = compiled.as_text()
    loops = re.findall(rf"(%fused\S*) \(.*: f32\[\].*\) -> f32\[{SIZE}\]", text)
    return len(set(loops) & set(re.findall(r"calls=([%\w.]+)", text.split("\nENTRY")[1])))


def only_first_is_quick(*names):
    cases = [names[0], *(pytest.param(name, marks=slow) for name in names[1:])]
    return pytest.mark.parametrize("name", cases)


@only_first_is_quick("irprop_plus_full", "adpbp90a", "adpbp90b")
def test_after_saves_copies_of_the_state(name):
    assert array_copies(compile_update(name)) == 0
    if jax.__version_info__ < (0, 12):  # Version 0.12 copies at most one array without it.
        assert array_copies(compile_without("after", name)) >= 2


@only_first_is_quick("irprop_plus", "irprop_plus_full", "adpbp90a", "adpbp90b")
def test_computed_once_keeps_the_losses_out_of_the_loops(name):
    """LLVM does not vectorize a loop that loads a float scalar, once threads split it unevenly."""
    assert loops_that_read_a_float_scalar(compile_update(name)) == 0
    assert loops_that_read_a_float_scalar(compile_without("computed_once", name)) > 0


def test_a_splitter_keeps_the_arithmetic_out_of_its_pieces():
    def copies(make_split):
        split = jax.jit(lambda x: make_split([8] * 6)(jnp.abs(x) + 1))
        return split.lower(jnp.ones(48)).compile().as_text().count(" abs(")

    assert copies(xla.splitter) == 1
    assert copies(lambda lengths: functools.partial(jax.lax.split, sizes=lengths)) == 6


def test_unstacked_entries_share_their_kernels():
    def distinct_slices(unstack):
        readers = jax.jit(lambda stack: [jnp.sin(entry) for entry in unstack(stack)])
        text = readers.lower(jnp.ones((6, 8))).compile().as_text()
        return len(set(re.findall(r"slice=\S+|dynamic_slice_sizes=\S+", text)))

    assert distinct_slices(xla.unstacked) == 1
    assert distinct_slices(jnp.unstack) == 6
