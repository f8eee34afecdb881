"""The compiled programs of `minimize`: found again for an equal call, and freed with their `fun`.

`jax.jit` keeps its static arguments alive. So no function or object is passed to it as one. Each
`Program` has jitted functions of its own, which borrow the static half of a call while they are
traced. All that JAX has cached for them goes when the `Program` goes.
"""

import collections
import contextlib
import contextvars
import dataclasses
import functools
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax

from rpropx._core.leaves import PyTree
from rpropx._minimize import loop, opening, whole
from rpropx._minimize.call import Call
from rpropx._minimize.ending import Ending, ending_of
from rpropx._minimize.fingerprint import Fingerprint, fingerprint
from rpropx._minimize.problem import Problem
from rpropx._minimize.result import RunState
from rpropx._minimize.run import Limits, Pause, Run
from rpropx._minimize.static import Static, combine, has_tracers, partition

# A function that lives on may be called with ever new settings. Only the latest programs are kept.
_MOST_PROGRAMS = 32
_STATIC: contextvars.ContextVar[Static] = contextvars.ContextVar("static")


@dataclasses.dataclass
class Pace:
    """How many evaluations fit into one stretch of a run. Until that is known, it is one."""

    evaluations: int = 1


class Program:
    """The jitted functions for all calls that differ only in their arrays and floats."""

    def __init__(self) -> None:
        @jax.jit
        def value_and_grad(traced: list[Any], params: PyTree) -> Any:
            return combine(traced, _STATIC.get()).value_and_grad(params)

        def problem(traced: list[Any], params: PyTree) -> Problem:
            call = combine(traced, _STATIC.get())
            return Problem.of(call, functools.partial(value_and_grad, traced), params)

        def start(traced: list[Any], x0: PyTree, history_rows: int | None) -> Run:
            return opening.start(problem(traced, x0), x0, history_rows=history_rows)

        def resume(traced: list[Any], run: Run, state: RunState) -> Run:
            return opening.resume(problem(traced, run.pending), run, state)

        def advance(traced: list[Any], run: Run, limits: Limits, pause: Pause) -> Any:
            posed = problem(traced, run.pending)
            run = loop.advance(posed, run, limits, pause)
            return run, ending_of(posed.objective, run, limits)

        def solve(traced: list[Any], x0: PyTree, *inputs: Any, **options: Any) -> Any:
            return whole.solve(problem(traced, x0), x0, *inputs, **options)

        def apply(traced: list[Any], function: Callable[..., Any], *inputs: Any) -> Any:
            return function(functools.partial(value_and_grad, traced), *inputs)

        self.value_and_grad = value_and_grad
        self.start = jax.jit(start, static_argnames="history_rows")
        self.resume = jax.jit(resume)
        self.advance = jax.jit(advance)
        self.solve = jax.jit(solve, static_argnames=("history_rows", "tqdm"))
        self.apply = jax.jit(apply, static_argnames="function")
        self.paces: dict[Any, Pace] = collections.defaultdict(Pace)
        self.is_concrete = False  # Whether it is known to close over no tracer.


class Bound(NamedTuple):
    """A `Program`, with the arrays of one call."""

    program: Program
    traced: list[Any]

    def start(
        self, x0: PyTree, limits: Limits, pause: Pause, *, history_rows: int | None
    ) -> Run | None:
        """A new run for Python to watch, or `None` if the call turns out to be under a trace."""
        program = self.program
        new_run = functools.partial(program.start, self.traced, x0, history_rows)
        program.is_concrete = program.is_concrete or self._proves_concrete(new_run, limits, pause)
        if not program.is_concrete:
            return None
        run = new_run()
        return None if has_tracers(run.phase) else run

    def _proves_concrete(self, new_run: Callable[[], Run], limits: Limits, pause: Pause) -> bool:
        """Try a new program out, since a closure hides its tracers until it is traced itself."""
        # The loss goes first, since even a start cannot run if that hides a sharded batch.
        if _hides_tracers(lambda: self.program.value_and_grad(self.traced, new_run().pending)):
            return False
        run = new_run()
        return not has_tracers(run.phase) and not _hides_tracers(self.advance, run, limits, pause)

    def resume(self, run: Run, state: RunState) -> Run:
        return self.program.resume(self.traced, run, state)

    def advance(self, run: Run, limits: Limits, pause: Pause) -> tuple[Run, Ending]:
        return self.program.advance(self.traced, run, limits, pause)

    def solve(self, x0: PyTree, *inputs: Any, **options: Any) -> tuple[Run, Ending]:
        return self.program.solve(self.traced, x0, *inputs, **options)

    def apply(self, function: Callable[..., Any], *inputs: Any) -> Any:
        """`function(value_and_grad, *inputs)`, compiled. `function` closes over nothing."""
        return self.program.apply(self.traced, function, *inputs)

    def pace(self, params: PyTree) -> Pace:
        """That of the last call with the same shapes, so that a small fit takes one stretch."""
        leaves = jax.tree.leaves((self.traced, params))
        return self.program.paces[tuple(getattr(leaf, "shape", ()) for leaf in leaves)]


def _hides_tracers(function: Callable[..., Any], *args: Any) -> bool:
    return has_tracers(jax.make_jaxpr(function)(*args).consts)


class _Entry(NamedTuple):
    """A cached program. `references` drop it when they die, or keep alive what cannot tell."""

    program: Program
    references: list[Any]


_CACHE: collections.OrderedDict[bytes, _Entry] = collections.OrderedDict()


@contextlib.contextmanager
def program_for(call: Call, *, runs_user_code: bool = False) -> Iterator[Bound]:
    """The program for `call`. It may be used only inside the `with` block.

    Args:
        runs_user_code: Whether that block runs a callback, which may change what `fun` sees after
            it has been traced.
    """
    traced, static = partition(call)
    key = fingerprint(static)
    entry = _CACHE.pop(key.digest, None)
    program = Program() if entry is None else entry.program
    token = _STATIC.set(static)
    try:
        yield Bound(program, traced)
    finally:
        _STATIC.reset(token)
        if entry is None:
            # Tracing may have changed what `fun` sees, if it counts its calls or caches a value.
            key = key if runs_user_code else fingerprint(static)
            entry = _Entry(program, _references(key, call.fun))
        _CACHE[key.digest] = entry
        if len(_CACHE) > _MOST_PROGRAMS:
            _CACHE.popitem(last=False)


def _references(key: Fingerprint, fun: Any) -> list[Any]:
    digest = key.digest

    def reference(obj: Any) -> Any:
        if not type(obj).__weakrefoffset__:
            return obj
        return weakref.ref(obj, functools.partial(_CACHE.pop, digest))

    # A method is made anew at each access, so its program lives as long as its object. The program
    # of a pytree, such as an Equinox module, also serves other instances, and so outlives this one.
    owner = getattr(fun, "__self__", fun)
    is_owner = jax.tree_util.all_leaves([owner]) and type(owner).__weakrefoffset__
    return [reference(obj) for obj in (*key.identities, *([owner] if is_owner else []))]
