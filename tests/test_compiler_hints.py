"""What each hint in `rpropx._core.xla` buys, read from the program that XLA compiles for a CPU.

Each test also compiles the update without the hint. If that half fails, XLA no longer needs it.
"""

import importlib
import re

import jax
import jax.numpy as jnp
import pytest

import rpropx

pytestmark = pytest.mark.usefixtures("cpu_devices")

SIZE = 100_003
MODULES = {
    "irprop_plus": "rpropx._classic.elementwise",
    "irprop_plus_full": "rpropx._classic.full_backtracking",
    "adpbp90a": "rpropx._classic.adpbp",
    "adpbp90b": "rpropx._classic.adpbp",
    "minibatch_rprop": "rpropx._minibatch.rule",
}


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
        patch.setattr(importlib.import_module(MODULES[name]), hint, lambda x, *_: x)
        jax.clear_caches()  # The rules' inner `jit`s remember their traces.
        try:
            return compile_update(name)
        finally:
            jax.clear_caches()


def array_copies(compiled):
    return len(re.findall(rf"= f32\[{SIZE}\]\S* copy\(", compiled.as_text()))


def temporary_bytes_per_parameter(compiled):
    return compiled.memory_analysis().temp_size_in_bytes / SIZE


def loops_that_read_a_float_scalar(compiled):
    """The fusions that write one float per parameter, and have a float scalar as an input."""
    return len(re.findall(rf"%fused\S* \(.*: f32\[\].*\) -> f32\[{SIZE}\]", compiled.as_text()))


@pytest.mark.parametrize("name", ["irprop_plus_full", "adpbp90a"])
def test_after_saves_copies_and_temporary_memory(name):
    hinted, plain = compile_update(name), compile_without("after", name)
    assert array_copies(hinted) == 0 < array_copies(plain)
    assert temporary_bytes_per_parameter(hinted) + 2 < temporary_bytes_per_parameter(plain)


@pytest.mark.parametrize("name", ["adpbp90b", "minibatch_rprop"])
def test_after_saves_three_passes_over_the_state(name):
    """It saves no memory here, because a rise or the end of a window needs temporary arrays."""
    assert array_copies(compile_update(name)) == 0
    assert array_copies(compile_without("after", name)) >= 3


@pytest.mark.parametrize("name", ["irprop_plus", "irprop_plus_full", "adpbp90a", "adpbp90b"])
def test_computed_once_keeps_the_losses_out_of_the_loops(name):
    """LLVM does not vectorize a loop that loads a float scalar, once threads split it unevenly."""
    assert loops_that_read_a_float_scalar(compile_update(name)) == 0
    assert loops_that_read_a_float_scalar(compile_without("computed_once", name)) > 0
