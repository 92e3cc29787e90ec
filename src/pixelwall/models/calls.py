"""Intercepts the calls by which images enter a model."""

import functools
import inspect
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any

from pixelwall.models.families import Family, Inputs

_ENTRIES = ("forward", "generate", "get_image_features", "forward_features", "forward_intermediates")
_USUAL_NAMES = {
    "x": "pixel_values",
    "hidden_states": "pixel_values",
    "grid_thw": "image_grid_thw",
    "inputs": "input_ids",
}


@dataclass(frozen=True)
class Call:
    """One outermost call of a model."""

    inputs: Inputs
    """Its arguments, under the names that transformers' models use."""
    generating: bool
    proceed: Callable[[Inputs], Any]
    """Runs it with these arguments, under the same names. It may be run more than once."""


Handler = Callable[[Call], Any]
"""Returns the call's result, usually from `call.proceed(call.inputs)`."""


@dataclass
class _Interception:
    handlers: list[Handler] = field(default_factory=list)
    shadowed: list[tuple[Any, str, Any]] = field(default_factory=list)
    """Each wrapped object and method, with the instance attribute (such as accelerate's) that was there."""


class _Entered(threading.local):
    def __init__(self) -> None:
        self.models: set[int] = set()


# Blocks may open and close in any order on different threads, so all on one model share its wrappers.
_interceptions: dict[int, _Interception] = {}
_lock = threading.Lock()
_entered = _Entered()


def intercept(family: Family, handler: Handler) -> None:
    """Sends every call of the model, from any thread, through `handler` until `release`."""
    with _lock:
        if (interception := _interceptions.get(id(family.model))) is None:
            interception = _interceptions[id(family.model)] = _Interception()
            for owner in dict.fromkeys([family.model, family.base, family.tower]):
                for name in (name for name in _ENTRIES if hasattr(owner, name)):
                    interception.shadowed.append((owner, name, vars(owner).get(name)))
                    setattr(
                        owner, name, _wrap(family.model, getattr(owner, name), name, interception.handlers)
                    )
        interception.handlers.append(handler)


def release(family: Family, handler: Handler) -> None:
    with _lock:
        interception = _interceptions[id(family.model)]
        interception.handlers.remove(handler)
        if not interception.handlers:
            for owner, name, previous in _interceptions.pop(id(family.model)).shadowed:
                if previous is None:
                    delattr(owner, name)
                else:
                    setattr(owner, name, previous)


@contextmanager
def unintercepted(model: Any) -> Iterator[None]:
    """Lets this thread's calls of the model through."""
    before = _entered.models
    _entered.models = before | {id(model)}
    try:
        yield
    finally:
        _entered.models = before


def _wrap(model: Any, method: Callable[..., Any], name: str, handlers: list[Handler]) -> Callable[..., Any]:
    @functools.wraps(method)
    def entry(*args: Any, **kwargs: Any) -> Any:
        if id(model) in _entered.models:
            return method(*args, **kwargs)
        parameters = inspect.signature(method).parameters.values() if args else ()
        positional = [one.name for one in parameters if one.kind < one.VAR_POSITIONAL][: len(args)]
        given = dict(zip(positional, args, strict=False)) | kwargs
        usual = {key: _USUAL_NAMES.get(key, key) for key in given}

        def run(waiting: Sequence[Handler], inputs: Inputs) -> Any:
            if waiting:
                return waiting[0](Call(inputs, name == "generate", functools.partial(run, waiting[1:])))
            return method(
                *(inputs[usual[key]] for key in positional),
                *args[len(positional) :],
                **{key: inputs[usual[key]] for key in kwargs},
            )

        inputs = {usual[key]: value for key, value in given.items()}
        # Images under another name, as a subclass may take them, are caught when they reach the tower.
        with nullcontext() if inputs.get("pixel_values") is None else unintercepted(model):
            return run(list(dict.fromkeys(handlers)), inputs)

    return entry
