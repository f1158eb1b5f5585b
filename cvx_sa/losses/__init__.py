"""One loss a class. Every module in this folder is found without being listed."""

import functools
import importlib
import pkgutil
from typing import Any

from cvx_sa.losses.base import Loss


def loss_for(atom: Any) -> Loss | None:
    """The loss equal to an elementwise convex atom, or to minus a concave one."""
    for atom_class in type(atom).__mro__:
        for loss_class in _by_atom().get(atom_class.__name__, []):
            if (loss := loss_class.from_atom(atom)) is not None:
                return loss
    return None


@functools.cache
def _by_atom() -> dict[str, list[type[Loss]]]:
    table: dict[str, list[type[Loss]]] = {}
    for found in pkgutil.iter_modules(__path__):
        module = importlib.import_module(f"{__name__}.{found.name}")
        for member in vars(module).values():
            if isinstance(member, type) and issubclass(member, Loss) and member.__module__ == module.__name__:
                for name in member.atoms:
                    table.setdefault(name, []).append(member)
    return table
