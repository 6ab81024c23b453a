"""Wraps a library's functions, so that the runtime sees their calls without changing them."""

from __future__ import annotations

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    Observer = Callable[..., None]


def observe_calls(owner: Any, name: str, after: Observer | None = None, **observers: Observer) -> None:
    """Replace the function `name` of the class or module `owner`. `wrap_function` describes the observers."""
    wrapper = wrap_function(getattr(owner, name), after=after, **observers)
    is_static = isinstance(vars(owner).get(name), staticmethod)
    setattr(owner, name, staticmethod(wrapper) if is_static else wrapper)


def wrap_function(
    function: Callable[..., Any],
    before: Observer | None = None,
    after: Observer | None = None,
    on_error: Observer | None = None,
) -> Callable[..., Any]:
    """Return `function` with observers that receive its arguments: `after` and `on_error` after its result or error."""
    import functools

    @functools.wraps(function)
    def observed_function(*args: Any, **kwargs: Any) -> Any:
        _call_observer(before, args, kwargs)
        try:
            result = function(*args, **kwargs)
        except Exception as error:
            _call_observer(on_error, (error, *args), kwargs)
            raise
        _call_observer(after, (result, *args), kwargs)
        return result

    return observed_function


def _call_observer(observer: Observer | None, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """Call `observer`. If the library's version differs from the expected one, the script must still run."""
    if observer:
        try:  # noqa: SIM105  Importing contextlib would slow every start.
            observer(*args, **kwargs)
        except Exception:
            pass
