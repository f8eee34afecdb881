"""The saved fields that a migration is given, and the way to carry some of them over."""

from typing import Any

from rpropx._core.leaves import PyTree
from rpropx._upgrade import misfit
from rpropx._upgrade.fit import fit

type Fields = dict[str, Any]


def kept(saved: Fields, like: Any, *names: str) -> dict[str, PyTree]:
    """The named fields of `saved`, whose layout has not changed, checked against those of `like`.

    Call it first, on a field that is shaped like the parameters, so that a state of other
    parameters gets its error before anything is computed from it.
    """
    fields = {}
    for name in names:
        with misfit.inside(like, name):
            fields[name] = fit(saved.get(name), getattr(like, name))
    return fields
