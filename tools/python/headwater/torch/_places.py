"""The places where Python code can keep something from one call to the next."""

import collections
import types
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True, eq=False)
class Place:
    """A container, a variable of a closure, or the attributes of an object or a class."""

    holder: Any
    #: If its keys are names in code: those to look at, where that is not all of them.
    names: Collection[str] | None = None
    #: What it has the attributes or the variables of, if it is not a plain container.
    owner: Any = None

    def read(self) -> dict[Any, Any]:
        holder, names = self.holder, self.names
        if isinstance(holder, list | set | collections.deque):
            return dict(enumerate(list(holder)))
        if isinstance(holder, types.CellType):
            return {name: holder.cell_contents for name in names or () if holder != types.CellType()}
        if isinstance(holder, Mapping | type):
            items = vars(holder) if isinstance(holder, type) else holder
            return dict(items) if names is None else {name: items[name] for name in names if name in items}
        return {name: getattr(holder, name) for name in names or () if hasattr(holder, name)}

    def restore(self, old: Mapping[Any, Any], key: Any) -> None:
        """Gives the key its old value, or none. A sequence or a set is restored whole."""
        holder = self.holder
        if isinstance(holder, list | set | collections.deque):
            holder.clear()
            (holder.update if isinstance(holder, set) else holder.extend)(old.values())
        elif isinstance(holder, dict):
            holder.__setitem__(key, old[key]) if key in old else holder.pop(key)
        else:
            name = "cell_contents" if isinstance(holder, types.CellType) else key
            setattr(holder, name, old[key]) if key in old else delattr(holder, name)
