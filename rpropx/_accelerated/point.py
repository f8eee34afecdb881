"""The point of one call, in blocks, with the limits that its bounds and dtypes set on a step."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array

from rpropx._accelerated.blocks import Blocks
from rpropx._core.box import Box
from rpropx._core.precision import cast, resolution, smallest_normal, working_dtype
from rpropx._core.rule import Part
from rpropx._core.step_size import longest_step


class Point:
    """Each list has one entry per block.

    Attributes:
        params: The parameters.
        grad: The gradient, as the user gave it.
        boxes: The bounds.
    """

    def __init__(self, blocks: Blocks, parts: list[Part]):
        self._blocks = blocks
        self._param_dtypes = [part.param.dtype for part in parts]
        self._grad_dtypes = [part.grad.dtype for part in parts]
        self.params = blocks.gather([part.param for part in parts])
        self.grad = blocks.gather([part.grad for part in parts])
        lower = self._faces([part.box.lower for part in parts], open_at=-jnp.inf)
        upper = self._faces([part.box.upper for part in parts], open_at=jnp.inf)
        self.boxes = list(map(Box, lower, upper))

    def resolution(self, vector: list[Array]) -> list[Array]:
        """The shortest step that moves each parameter from its value in `vector`."""
        return self._by_dtype(_resolution, self._param_dtypes, vector)

    def update_resolution(self, vector: list[Array]) -> list[Array]:
        """Likewise for an update, which has the dtype of the gradient."""
        return self._by_dtype(_resolution, self._grad_dtypes, vector)

    @property
    def shortest_steps(self) -> list[Array]:
        """No device flushes a step of this length to 0, nor its rounding error."""

        def shortest(_: Array, dtype: Any) -> float:
            working = working_dtype(dtype)
            return smallest_normal(working) / float(jnp.finfo(working).eps)

        return self._by_dtype(shortest, self._param_dtypes, self.params)

    @property
    def longest_steps(self) -> list[Array]:
        return self._by_dtype(lambda _, dtype: longest_step(dtype), self._param_dtypes, self.params)

    def room(self, origins: list[Array], side: int) -> list[Array] | None:
        """The longest moves that the bounds allow, downwards or upwards. Without any, `None`."""
        if all(box.is_open for box in self.boxes):
            return None
        return [
            box.cut(origin, jnp.broadcast_to(side * longest, origin.shape))
            for box, origin, longest in zip(self.boxes, origins, self.longest_steps)
        ]

    def _faces(self, faces: list[Array | None], *, open_at: float) -> list[Any]:
        if all(face is None for face in faces):
            return [None] * len(self.params)
        whole = (
            jnp.broadcast_to(open_at if face is None else face, shape)
            for face, shape in zip(faces, self._blocks.part_shapes)
        )
        return self._blocks.gather(list(whole))

    def _by_dtype(
        self, fn: Callable[[Array, Any], Any], dtypes: list[Any], vector: list[Array]
    ) -> list[Array]:
        """`fn(block, dtype)`, where each coordinate gets the result for its part's dtype."""
        blocks = self._blocks
        first, *others = dict.fromkeys(dtypes)
        results = [cast(fn(block, first), blocks.dtype) for block in vector]
        for dtype in others:
            flags = [
                jnp.full(shape, own == dtype) for shape, own in zip(blocks.part_shapes, dtypes)
            ]
            results = [
                jnp.where(has_dtype, cast(fn(block, dtype), blocks.dtype), result)
                for has_dtype, block, result in zip(blocks.gather(flags, bool), vector, results)
            ]
        return results


def _resolution(block: Array, dtype: Any) -> Array:
    return resolution(block.astype(dtype))
