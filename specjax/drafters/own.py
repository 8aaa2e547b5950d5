"""Finds and builds a drafter that is defined outside the package."""

import inspect
import pkgutil
from collections.abc import Callable

from specjax.drafters.base import Drafter
from specjax.errors import ConfigError
from specjax.models.decoder import FINAL, Decoder

# A drafter, or a class or function that makes one: from the loaded target, if it needs an argument.
OwnDrafter = Drafter | Callable[[Decoder], Drafter] | Callable[[], Drafter]


def import_drafter(name: str) -> OwnDrafter:
    """What `module:name` stands for. This runs the module, so the name must come from the operator."""
    if ":" not in name or "/" in name or ".py:" in name:
        raise ConfigError(f"speculative_drafter must be module:name, as in my_drafter:Repeat, got {name!r}")
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError, SyntaxError, ValueError) as error:
        raise ConfigError(f"speculative_drafter {name} cannot be imported: {error}") from error


def build_drafter(own: OwnDrafter, target: Decoder) -> Drafter:
    drafter: object = own
    if not isinstance(own, Drafter) and callable(own):
        make: Callable[..., object] = own
        drafter = make(target) if _wants_target(own) else make()
    if not isinstance(drafter, Drafter):
        raise ConfigError(f"a drafter must be a specjax.Drafter, or make one, but this is a {type(drafter).__name__}")
    layers = target.config.layers
    if not all(tap == FINAL or 0 <= tap <= layers for tap in drafter.taps):
        raise ConfigError(f"{type(drafter).__name__} taps {list(drafter.taps)}, but the target has -1 to {layers}")
    return drafter


def _wants_target(make: Callable[..., object]) -> bool:
    # A module class hides its signature behind its metaclass's.
    function, given = (make.__init__, [None]) if isinstance(make, type) else (make, [])  # type: ignore[misc]
    try:
        inspect.signature(function).bind(*given)
    except TypeError:
        return True
    return False
