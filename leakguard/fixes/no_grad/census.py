"""Follows, weakly, the tensors that have a graph and the optimizers of this process.

A search of the heap takes over 100 ms under RLlib, and a torch function mode can change which
kernels run. But every new object waits in the collector's youngest generation until the next
collection, so a look at those few hundred just before each collection sees them all.
"""

import gc
import weakref
from itertools import chain, compress
from typing import Any

from leakguard.failsafe import Fuse
from leakguard.probes.classes import family
from leakguard.probes.tensors import instances

_FROZEN_BY_USER = 10_000


class Census:
    def __init__(self, torch: Any) -> None:
        self._torch = torch
        self._tensors: dict[int, weakref.ref[Any]] = {}
        self._optimizers: dict[int, weakref.ref[Any]] = {}
        self._wanted = self._classes()
        self._fuse = Fuse("the no_grad fix")
        gc.callbacks.append(self._before_collection)

    def close(self) -> None:
        gc.callbacks.remove(self._before_collection)

    @property
    def broken(self) -> bool:
        return self._fuse.blown

    @property
    def sees_all(self) -> bool:
        """`gc.freeze()` hides what it freezes. Python itself freezes a few hundred objects."""
        return gc.get_freeze_count() < _FROZEN_BY_USER

    def search_heap(self) -> None:
        """Also finds what is older than the census, and old tensors given a graph in place."""
        self._wanted = self._classes()
        self._note(instances(list(self._wanted.values())))

    def take_tensors(self) -> list[Any]:
        """The tensors followed so far, which are followed no longer unless they are kept."""
        if self._classes() != self._wanted:
            self.search_heap()
        self._note_young()
        references, self._tensors = self._tensors, {}
        return _alive(references)

    def keep(self, tensors: list[Any]) -> None:
        self._tensors.update((id(tensor), weakref.ref(tensor)) for tensor in tensors)

    def optimizers(self) -> list[Any]:
        optimizers = _alive(self._optimizers)
        self._optimizers = {id(each): weakref.ref(each) for each in optimizers}
        return optimizers

    def _classes(self) -> dict[int, type]:
        return {id(cls): cls for cls in (self._torch.Tensor, *family(self._torch.optim.Optimizer))}

    def _before_collection(self, phase: str, info: dict[str, int]) -> None:
        if phase == "start":
            self._fuse(self._note_young)

    def _note_young(self) -> None:
        # Fetched, filtered and let go in one call into C. If another thread ran meanwhile, it
        # could not finish a tuple that it was building, and would get a SystemError.
        young: list[Any] = []
        fetch = map(young.extend, map(gc.get_objects, (0,)))
        wanted = compress(young, map(self._wanted.__contains__, map(id, map(type, young))))
        self._note(list(chain(fetch, wanted, iter(young.clear, None)))[1:])

    def _note(self, objects: list[Any]) -> None:
        tensor = self._torch.Tensor
        # A collection can come inside the user's own function mode, which must not see this.
        with self._torch._C.DisableTorchFunction():
            for found in objects:
                if type(found) is not tensor:
                    self._optimizers[id(found)] = weakref.ref(found)
                elif not found.is_leaf:
                    self._tensors[id(found)] = weakref.ref(found)


def _alive(references: dict[int, weakref.ref[Any]]) -> list[Any]:
    return [found for ref in list(references.values()) if (found := ref()) is not None]
