"""What layers keep between steps. Each kind of layer defines its own state, and the cache only holds them."""

import dataclasses
import operator
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol, Self

import jax
from jax.sharding import PartitionSpec
from jaxtyping import Array, Int

from kernels_pallas.backend import Backend
from specjax.rounding import cdiv

Pending = Any  # what one layer knows of the tokens outside its state, as a pytree of arrays [B, M, ...]


@dataclass(frozen=True)
class CacheConfig:
    """The sizes of all device state. Target and drafter share page numbers, so one table serves both.

    The target's sliding layers may have a pool of their own, and then a second table.
    """

    slots: int  # requests that can run at once
    context_length: int  # tokens in a request, prompt and output together
    pages: int
    page_size: int
    backend: Backend = "reference"
    images: int = 0  # in a request, at most
    image_rows: int = 0  # encoded tokens of images that can wait for prefill

    window: int = field(default=0, kw_only=True)  # tokens that a sliding layer sees, counting the query's own
    window_pages: int = field(default=0, kw_only=True)  # 0 leaves those layers in the common pages

    @property
    def table_width(self) -> int:
        return cdiv(self.context_length, self.page_size)

    @property
    def table_columns(self) -> int:
        """Of all a request's tables, side by side."""
        return self.table_width * (2 if self.window_pages else 1)

    @property
    def window_reach(self) -> int:
        """The pages before its own that a token sees in a sliding layer."""
        return cdiv(self.window - 1, self.page_size)

    def window_span(self, tokens: int) -> int:
        """The most pages that so many consecutive tokens see or fill in a sliding layer."""
        return self.window_reach + cdiv(tokens - 1, self.page_size) + 1


class Accepted(NamedTuple):
    """Which of a pass's pending tokens are kept, and their requests' pages."""

    positions: Int[Array, "B M"]  # -1 for a token that is dropped
    page_table: Int[Array, "B W"]
    window_table: Int[Array, "B W"] | None = None


class LayerState:
    """The state of all layers of one kind, stacked on a leading axis, so that one write commits them all.

    A subclass is a frozen dataclass and a pytree. What it keeps of a token lies under that token's page number.
    """

    def specs(self) -> list[PartitionSpec]:
        """Where each of its arrays lies on the mesh."""
        raise NotImplementedError

    def pending_spec(self) -> PartitionSpec:
        """Where a layer's `Pending` lies on the mesh. Another answer than the true one costs only time."""
        return PartitionSpec()

    def commit(self, pending: Sequence[Pending], accepted: Accepted) -> Self:
        """Keeps the accepted tokens. `pending` has an entry for each of its layers, in order."""
        raise NotImplementedError

    def commit_stacked(self, pending: Pending, accepted: Accepted, *, layers: int) -> Self:
        """The same, with the layers on a leading axis of each array."""
        return self.commit([jax.tree.map(operator.itemgetter(layer), pending) for layer in range(layers)], accepted)


class StateSpec(Protocol):
    """Describes one layer's state. Layers whose specs are equal share a `LayerState`, so it must be hashable."""

    def init(self, config: CacheConfig, layers: int) -> LayerState:
        """The empty state of so many layers."""


class StateOf(NamedTuple):
    """In place of a spec, for a layer that only reads the state of an earlier one."""

    layer: int


class Place(NamedTuple):
    """Where a layer's state is in a cache."""

    kind: int  # which of its states
    layer: int  # which of that state's layers


@jax.tree_util.register_dataclass
@dataclass(frozen=True, kw_only=True)
class Cache:
    """The states of a stack of layers."""

    states: tuple[LayerState, ...]
    places: tuple[Place, ...] = field(metadata={"static": True})  # for each layer, and then each indexer
    page_size: int = field(metadata={"static": True})
    backend: Backend = field(metadata={"static": True})  # the one asked for. A state that cannot take it has its own

    @classmethod
    def create(cls, specs: Sequence[StateSpec | StateOf], config: CacheConfig) -> "Cache":
        """An empty cache for layers with these specs."""
        kinds = [spec for spec in dict.fromkeys(specs) if not isinstance(spec, StateOf)]
        states = tuple(kind.init(config, specs.count(kind)) for kind in kinds)
        places: list[Place] = []
        for layer, spec in enumerate(specs):
            if isinstance(spec, StateOf):
                places.append(places[spec.layer])
            else:
                places.append(Place(kinds.index(spec), specs[:layer].count(spec)))
        return cls(
            states=states,
            places=tuple(places),
            page_size=config.page_size,
            backend=config.backend,
        )

    def specs(self) -> list[PartitionSpec]:
        return [spec for state in self.states for spec in state.specs()]

    def with_states(self, states: Sequence[LayerState]) -> "Cache":
        return dataclasses.replace(self, states=tuple(states))

    def by_kind(self, pending: Sequence[Pending]) -> list[list[Pending]]:
        """An entry for each layer, sorted into a list for each state."""
        lists: list[list[Pending]] = [[] for _ in self.states]
        for place, own in zip(self.places, pending, strict=True):
            lists[place.kind].append(own)
        return lists

    def commit_stacked(self, pending: Sequence[Pending], accepted: Accepted) -> "Cache":
        """As `commit`, with an entry for each state, whose arrays have its layers on a leading axis."""
        states = []
        for kind, (state, own) in enumerate(zip(self.states, pending, strict=True)):
            layers = sum(place.kind == kind for place in self.places)
            states.append(state.commit_stacked(own, accepted, layers=layers))
        return self.with_states(states)

    def commit(self, pending: Sequence[Pending], accepted: Accepted) -> "Cache":
        """Keeps the accepted tokens of a pass. `pending` has an entry for each layer."""
        both = zip(self.states, self.by_kind(pending), strict=True)
        return self.with_states([state.commit(own, accepted) for state, own in both])
