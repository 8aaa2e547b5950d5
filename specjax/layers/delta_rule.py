"""The gated delta rule over trees, from and to a state that lies in pages. All of it is one device's share.

Token i decays the matrix and adds k_i u_i^T, where the update u_i is the share beta_i of what the matrix lacks of v_i.
So a token's matrix is the stored one plus its ancestors' updates, and is formed only where it is to be stored.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.scipy.linalg import solve_triangular
from jaxtyping import Array, Bool, Float, Int

from specjax.layers.batch import ForwardBatch
from specjax.rounding import cdiv

_ROWS = 32  # states that a commit holds at once, unless the batch is larger
_FEW = 8  # tokens, up to which launching a library's routine takes longer than its work


def product(subscripts: str, *operands: Array, precision: str = "highest") -> Array:
    """`einsum` in float32. For few tokens it is a sum of broadcasts, which XLA fuses with its neighbours."""
    *inputs, output = subscripts.replace("->", ",").split(",")
    sizes = {
        axis: size for axes, x in zip(inputs, operands, strict=True) for axis, size in zip(axes, x.shape, strict=True)
    }
    if max(sizes.get(axis, 1) for axis in "qm") > _FEW:
        return jnp.einsum(subscripts, *operands, precision=precision)
    order = list(sizes)
    result = jnp.float32(1)
    for axes, x in zip(inputs, operands, strict=True):
        x = x.transpose(sorted(range(x.ndim), key=lambda i: order.index(axes[i])))
        result = result * x.reshape([sizes[axis] if axis in axes else 1 for axis in order])
    kept = [axis for axis in order if axis in output]
    summed = [i for i, axis in enumerate(order) if axis not in output]
    return jnp.sum(result, summed).transpose([kept.index(axis) for axis in output])


def _inverse(lower: Float[Array, "B H Q Q"]) -> Float[Array, "B H Q Q"]:
    """Of `1 + lower`, of which only the part below the diagonal is read."""
    one = jnp.broadcast_to(jnp.eye(lower.shape[-1]), lower.shape)
    if lower.shape[-1] > _FEW:
        return solve_triangular(lower, one, lower=True, unit_diagonal=True)
    rows: list[Array] = []
    for i in range(lower.shape[-1]):
        rows.append(one[:, :, i] - sum(lower[:, :, i, j, None] * row for j, row in enumerate(rows)))
    return jnp.stack(rows, 2)


class Memory(NamedTuple):
    """The state after some token. A cache holds one for each layer and page: that after the page's newest token."""

    matrix: Float[Array, "*rows H Dk Dv"]  # float32
    tail: Float[Array, "*rows lags C"]  # the convolution's last inputs


class Steps(NamedTuple):
    """What tokens outside the cache add to its state."""

    inputs: Float[Array, "B M C"]  # of the convolution
    keys: Float[Array, "B M G Dk"]  # in the delta rule, one for each head
    updates: Float[Array, "B M H Dv"]
    decay: Float[Array, "B M H"]  # its logarithm
    total: Float[Array, "B M H"]  # of that over the token and its ancestors

    @property
    def precision(self) -> str:
        """Of large products. A 16-bit model's may use the matrix units, which round no more than its inputs were."""
        return "highest" if self.inputs.dtype == jnp.float32 else "high"

    def among(self, pending: "Steps | None", batch: ForwardBatch) -> "Steps":
        """The batch's own steps, in their places among any pending ones. The inputs are there already."""
        return self if pending is None else Steps(self.inputs, *map(batch.among_pending, pending[1:], self[1:]))


def last_pages(table: Int[Array, "B W"], lengths: Int[Array, "B"], page_size: int) -> Int[Array, "B"]:
    return jnp.take_along_axis(table, (lengths[:, None] - 1) // page_size, 1, mode="clip")[:, 0]


def recall(
    memory: Memory, layer: Array, *, table: Int[Array, "B W"], lengths: Int[Array, "B"], page_size: int
) -> Memory:
    """The state after each request's first `lengths` tokens, which must be all that their last page has seen."""
    pages = last_pages(table, lengths, page_size)
    begun = lengths > 0
    return Memory(
        matrix=jnp.where(begun[:, None, None, None], memory.matrix[layer, pages], 0),
        tail=jnp.where(begun[:, None, None], memory.tail[layer, pages], 0),
    )


def inputs_at(
    wanted: Int[Array, "B R n"],
    *,
    visible: Bool[Array, "B R M"],
    positions: Int[Array, "B M"],
    inputs: Float[Array, "B M C"],
    tail: Float[Array, "B lags C"],
    lengths: Int[Array, "B"],
) -> Float[Array, "B R n C"]:
    """The convolution's inputs at these positions: each row's own ancestors', or before them the stored ones."""
    lags = tail.shape[1]
    age = wanted - lengths[:, None, None]  # negative for a stored token
    own = (visible[:, :, None] & (positions[:, None, None] == wanted[..., None])).argmax(-1)
    index = (lags + jnp.where(age < 0, age, own)).reshape(len(wanted), -1, 1)
    return jnp.take_along_axis(jnp.concatenate([tail, inputs], 1), index, 1, mode="clip").reshape(*wanted.shape, -1)


def advance(
    matrix: Float[Array, "B H Dk Dv"],
    *,
    q: Float[Array, "B Q H Dk"],
    v: Float[Array, "B Q H Dv"],
    beta: Float[Array, "B Q H"],
    steps: Steps,
    mask: Bool[Array, "B Q M"],
    offset: int | Array,
    continues: Bool[Array, "B"] | None,
) -> tuple[Float[Array, "B Q H Dv"], Steps, Float[Array, "B H Dk Dv"]]:
    """The results of the Q tokens from `offset` among the steps, which so far lack their updates and totals.

    A row that `continues` the one above starts from that one's last matrix. Also returns what each started from.
    """
    own = functools.partial(lax.dynamic_slice_in_dim, start_index=offset, slice_size=q.shape[1], axis=1)
    put = functools.partial(lax.dynamic_update_slice_in_dim, start_index=offset, axis=1)
    large = functools.partial(product, precision=steps.precision)
    total = product("bqm,bmh->bqh", mask.astype(jnp.float32), steps.decay)
    steps = steps._replace(total=put(steps.total, total))
    # From here on the heads come first, as the batch of each product.
    q, v, beta, total = (x.swapaxes(1, 2) for x in (q, v, beta, total))
    k = own(steps.keys).swapaxes(1, 2)
    keys = steps.keys.swapaxes(1, 2)
    totals = steps.total.swapaxes(1, 2)
    # What is left at each token of an ancestor's update, and of the stored matrix.
    left = jnp.exp(jnp.where(mask[:, None], total[..., None] - totals[:, :, None], -jnp.inf))
    stored = jnp.exp(total)[..., None]

    # The updates solve a triangular system, as parents come first. They are `free - bound @ matrix`.
    overlap = large("bhqk,bhmk->bhqm", k, keys) * left
    earlier = put(steps.updates, jnp.zeros_like(own(steps.updates))).swapaxes(1, 2)
    if keys.shape != k.shape:
        v -= large("bhqm,bhmv->bhqv", overlap, earlier)
    solution = _inverse(own(overlap, axis=3) * beta[..., None]) * beta[:, :, None]
    free = large("bhqm,bhmv->bhqv", solution, v)
    bound = large("bhqm,bhmk->bhqk", solution * stored.mT, k)

    if continues is None:
        updates = free - large("bhqk,bhkv->bhqv", bound, matrix)
    else:
        faded = k * left[:, :, -1, :, None]
        remains = stored[:, :, -1, None]

        # In place, because XLA for GPUs allocates the results of every layer's scan at the start of the step.
        def tile(i: Array, carried: tuple[Array, ...]) -> tuple[Array, ...]:
            before, starts, updates = carried
            start = jnp.where(continues[i], before, starts[i])
            update = updates[i] - large("hqk,hkv->hqv", bound[i], start)
            after = remains[i] * start + large("hqk,hqv->hkv", faded[i], update)
            starts = lax.dynamic_update_index_in_dim(starts, start, i, 0)
            updates = lax.dynamic_update_index_in_dim(updates, update, i, 0)
            return after, starts, updates

        _, matrix, updates = lax.fori_loop(0, len(matrix), tile, (matrix[0], matrix, free))
    scores = large("bhqk,bhmk->bhqm", q, keys) * left
    out = stored * large("bhqk,bhkv->bhqv", q, matrix)
    out += large("bhqm,bhmv->bhqv", scores, put(earlier, updates, axis=2))
    return out.swapaxes(1, 2), steps._replace(updates=put(steps.updates, updates.swapaxes(1, 2))), matrix


def added(steps: Steps, left: Float[Array, "B W M H"]) -> Float[Array, "B W H Dk Dv"]:
    """What the steps add to each of W matrices, in which the share `left` of each step remains."""
    large = functools.partial(product, precision=steps.precision)
    rows, _, groups, key_dim = steps.keys.shape
    heads, value_dim = steps.updates.shape[2:]
    if groups == heads:
        return large("bwmhk,bmhv->bwhkv", left[..., None] * steps.keys[:, None], steps.updates)
    faded = (left[..., None] * steps.updates[:, None]).reshape(*left.shape[:3], groups, -1, value_dim)
    return large("bmgk,bwmgrv->bwgrkv", steps.keys, faded).reshape(rows, -1, heads, key_dim, value_dim)


class Stops(NamedTuple):
    """The tokens after which each row's state is stored: its last in each page that it touches."""

    positions: Int[Array, "B M"]  # of the row's steps; negative for those that are not kept
    first: Int[Array, "B"]  # of the others
    ends: Int[Array, "B W"]  # the position of each stop
    pages: Int[Array, "B W"]  # its page, or the one past the last where nothing is stored

    @classmethod
    def of(
        cls,
        memory: Memory,
        positions: Int[Array, "B M"],
        *,
        table: Int[Array, "B _"],
        page_size: int,
        continued: Bool[Array, "B"] | bool = False,
    ) -> "Stops":
        """A row that is `continued` leaves its unfinished page to the next."""
        first = jnp.where(positions >= 0, positions, 2**30).min(1)
        last = positions.max(1, keepdims=True)
        columns = first[:, None] // page_size + jnp.arange(1 + cdiv(positions.shape[1] - 1, page_size))
        ends = jnp.minimum((columns + 1) * page_size - 1, last)
        is_due = (ends % page_size == page_size - 1) | ~jnp.reshape(continued, (-1, 1))
        pages = jnp.take_along_axis(table, columns, 1, mode="clip")
        pages = jnp.where((columns * page_size <= last) & is_due, pages, memory.matrix.shape[1])
        return cls(positions=positions, first=first, ends=ends, pages=pages)

    @property
    def taken(self) -> Bool[Array, "B W M"]:
        """The steps up to each stop."""
        return (self.positions[:, None] >= 0) & (self.positions[:, None] <= self.ends[..., None])


def store(memory: Memory, layer: Array, *, before: Memory, steps: Steps, stops: Stops) -> Memory:
    """Advances `before` by the steps, and stores the state at each stop."""
    is_end = stops.positions[:, None] == stops.ends[..., None]
    total = jnp.where(is_end[..., None], steps.total[:, None], 0).sum(2)
    left = jnp.exp(jnp.where(stops.taken[..., None], total[:, :, None] - steps.total[:, None], -jnp.inf))
    matrix = jnp.exp(total)[..., None, None] * before.matrix[:, None] + added(steps, left)
    memory = memory._replace(matrix=memory.matrix.at[jnp.reshape(layer, (-1, 1)), stops.pages].set(matrix, mode="drop"))
    return store_tails(memory, layer, before=before.tail, inputs=steps.inputs, stops=stops)


def store_tails(
    memory: Memory, layer: Array, *, before: Float[Array, "B lags C"], inputs: Float[Array, "B M C"], stops: Stops
) -> Memory:
    """The convolution's part of `store`."""
    wanted = stops.ends[..., None] + jnp.arange(1 - before.shape[1], 1)
    tail = inputs_at(
        wanted, visible=stops.taken, positions=stops.positions, inputs=inputs, tail=before, lengths=stops.first
    )
    return memory._replace(tail=memory.tail.at[jnp.reshape(layer, (-1, 1)), stops.pages].set(tail, mode="drop"))


def commit(
    memory: Memory, layers: Sequence[Steps], *, table: Int[Array, "B W"], positions: Int[Array, "B M"], page_size: int
) -> Memory:
    """`store` for every layer, from the state that the pages hold. A small batch takes several layers as more rows."""
    batch = len(table)
    divisors = (size for size in range(1, len(layers) + 1) if len(layers) % size == 0)
    size = max(size for size in divisors if size * batch <= max(_ROWS, batch))
    table, positions = (jnp.tile(x, (size, 1)) for x in (table, positions))
    for first in range(0, len(layers), size):
        steps = jax.tree.map(lambda *parts: jnp.concatenate(parts), *layers[first : first + size])
        layer = first + jnp.arange(size).repeat(batch)
        memory = _commit(memory, layer, steps=steps, table=table, positions=positions, page_size=page_size)
    return memory


@functools.partial(jax.jit, static_argnames="page_size")
def _commit(
    memory: Memory,
    layer: Array,
    *,
    steps: Steps,
    table: Int[Array, "B W"],
    positions: Int[Array, "B M"],
    page_size: int,
) -> Memory:
    """`store`, from the state that the pages hold."""
    lengths = jnp.where(positions < 0, positions.max(1, keepdims=True), positions).min(1)
    before = recall(memory, layer, table=table, lengths=lengths, page_size=page_size)
    stops = Stops.of(memory, positions, table=table, page_size=page_size)
    return store(memory, layer, before=before, steps=steps, stops=stops)
