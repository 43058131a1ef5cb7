"""Wraps the user's hooks, to note which autograd nodes each one makes or to turn gradients off."""

import inspect
import itertools
import operator
import os
import threading
import weakref
from bisect import bisect_right
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from types import FunctionType, MethodType
from typing import Any

_MAX_SPANS = 100_000
_MISSING = object()
_numbers = itertools.count()


@dataclass(frozen=True)
class Site:
    """Where a hook is looked up: a method of `owner`, or a setting of it that holds functions."""

    owner: Any
    attribute: str


@dataclass(frozen=True)
class Hook:
    name: str
    source: str | None


class Hooks:
    """The wrapped hooks of one process, or of one algorithm in it."""

    def __init__(self, torch: Any, no_grad: bool) -> None:
        self.name = f"leakguard-{next(_numbers)}"
        """Two algorithms in one process must not take each other's graphs for their own."""
        self._no_grad = torch.no_grad if no_grad else None
        # Each thread numbers its autograd nodes as it makes them.
        self._next_node = torch.autograd._get_sequence_nr
        self._thread = threading.get_ident()
        self._inside = False
        self._starts: list[int] = []
        self._spans: list[tuple[int, Hook]] = []
        self._wrapped: dict[tuple[int, str], tuple[weakref.ref[Any], Any]] = {}
        self.on_graph: Callable[[], object] | None = None
        """Called once, when a hook first makes a node."""

    def wrap(self, sites: Iterable[Site]) -> None:
        """Wrap those that are not wrapped already."""
        self._thread = threading.get_ident()
        self._wrapped = {key: kept for key, kept in self._wrapped.items() if kept[0]() is not None}
        for site in sites:
            # Python looks __call__ up on the class.
            owner = type(site.owner) if site.attribute == "__call__" else site.owner
            own = vars(owner).get(site.attribute, _MISSING)
            if isinstance(own[0] if isinstance(own, list) else own, _Wrapper):
                continue
            if (wrapper := self._wrapper(owner, site.attribute, own)) is not None:
                was_own = own is not _MISSING and type(own)
                self._wrapped[id(owner), site.attribute] = weakref.ref(owner), was_own
                _set(owner, site.attribute, wrapper)

    def unwrap(self) -> None:
        for (_, attribute), (reference, was_own) in self._wrapped.items():
            owner = reference()
            current = None if owner is None else vars(owner).get(attribute)
            if isinstance(current, list):
                _set(owner, attribute, was_own(getattr(f, "__wrapped__", f) for f in current))
            elif isinstance(current, _Wrapper):
                _set(owner, attribute, current.__wrapped__ if was_own else _MISSING)
        self._wrapped.clear()

    def _wrapper(self, owner: Any, attribute: str, own: Any) -> Any:
        if isinstance(own, list | tuple):
            return [_Wrapper(self, function) for function in own]
        if own is not _MISSING:
            return _Wrapper(self, own, owner if isinstance(owner, type) else None)
        method = inspect.getattr_static(owner, attribute)
        if isinstance(method, _Wrapper):
            return None
        if isinstance(owner, type):
            return _Wrapper(self, method, owner)
        if isinstance(method, FunctionType):
            return _MethodWrapper(self, method, owner)
        return _Wrapper(self, getattr(owner, attribute))

    def call(self, hook: Hook, function: Any, args: Any, kwargs: Any) -> Any:
        if self._no_grad is not None:
            with self._no_grad():
                return function(*args, **kwargs)
        if self._inside or threading.get_ident() != self._thread:
            return function(*args, **kwargs)
        self._inside, start = True, self._next_node()
        try:
            return function(*args, **kwargs)
        finally:
            self._inside, end = False, self._next_node()
            if end != start:
                self._note(start, end, hook)

    def _note(self, start: int, end: int, hook: Hook) -> None:
        if self._spans and self._spans[-1] == (start, hook):
            self._spans[-1] = end, hook
            return
        if len(self._starts) >= _MAX_SPANS:
            del self._starts[: _MAX_SPANS // 2], self._spans[: _MAX_SPANS // 2]
        self._starts.append(start)
        self._spans.append((end, hook))
        if on_graph := self.on_graph:
            self.on_graph = None
            on_graph()

    def maker(self, node_number: int) -> Hook | None:
        """The hook that made this node, if one did since `forget`."""
        index = bisect_right(self._starts, node_number) - 1
        if index < 0:
            return None
        end, hook = self._spans[index]
        return hook if node_number < end else None

    @property
    def made_nodes(self) -> bool:
        return bool(self._spans)

    def forget(self) -> None:
        self._starts.clear()
        self._spans.clear()


def _set(owner: Any, attribute: str, value: Any) -> None:
    """Past any __setattr__: configs are frozen, and torch modules register what they are given."""
    if not isinstance(owner, type):
        if value is _MISSING:
            del vars(owner)[attribute]
        else:
            vars(owner)[attribute] = value
    elif value is _MISSING:
        delattr(owner, attribute)
    else:
        setattr(owner, attribute, value)


class _Wrapper:
    """Pickles and copies as the function it wraps, so that no checkpoint needs leakguard."""

    def __init__(self, hooks: Hooks, function: Any, cls: type | None = None) -> None:
        self._hooks = hooks
        self.__wrapped__ = function
        name = getattr(function, "__name__", type(function).__name__)
        code = getattr(inspect.unwrap(function), "__code__", None)
        self._hook = Hook(
            name if cls is None else f"{cls.__name__}.{name}",
            code and f"{os.path.basename(code.co_filename)}:{code.co_firstlineno}",
        )

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._hooks.call(self._hook, self.__wrapped__, args, kwargs)

    def __get__(self, instance: Any, cls: type | None = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def __getattr__(self, name: str) -> Any:
        if name == "__deepcopy__":
            raise AttributeError(name)
        return getattr(self.__wrapped__, name)

    def __reduce__(self) -> tuple[Any, ...]:
        return operator.getitem, ([self.__wrapped__], 0)


class _MethodWrapper(_Wrapper):
    """Kept on the instance, which it holds weakly so as to make no cycle."""

    def __init__(self, hooks: Hooks, function: Any, owner: Any) -> None:
        super().__init__(hooks, function, type(owner))
        self._owner = weakref.ref(owner)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._hooks.call(self._hook, self.__wrapped__, (self._owner(), *args), kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return partial, (self.__wrapped__, self._owner())
