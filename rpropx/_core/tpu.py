"""Refusing on a TPU what it cannot do. Only lowering knows the platform, so this is a primitive."""

from typing import Any

from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir

_float64_bits = Primitive("rpropx_float64_bits")


def unless_on_tpu(bits: Array) -> Array:
    """`bits`, which are those of float64 numbers. Lowering them for a TPU raises an error."""
    return _float64_bits.bind(bits)


def _refuse(*_: Any) -> Any:
    raise ValueError(
        "This optimizer keeps flags in the last bits of its step sizes, and a TPU only emulates "
        "float64, without access to those bits. Use float32 parameters, or `accelerated_rprop`, "
        "`adpbp90a` or `adpbp90b`."
    )


_float64_bits.def_impl(lambda bits: bits)
_float64_bits.def_abstract_eval(lambda bits: bits)
batching.defvectorized(_float64_bits)
mlir.register_lowering(_float64_bits, lambda _, bits: [bits])
mlir.register_lowering(_float64_bits, _refuse, platform="tpu")
