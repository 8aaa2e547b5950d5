"""Runs an acceptance rule of the user's own, in place of shared noise or rejection sampling."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from specjax.drafters.base import Context
from specjax.drafters.tree import Tree
from specjax.errors import ConfigError

# (tree, target_probs, draft_probs, key) -> (the last node that it accepts, the token after that), for one request.
Rule = Callable[[Tree, Float[Array, "N V"], Float[Array, "N-1 V"] | None, Array], tuple[Any, Any]]

OFF_PATH = -2  # the choice of a node that the rule has not accepted
_FAILED = -1  # as the kernels choose where logits hold a NaN
_STREAM = -2  # of the root's position. Drafts and our own rules draw from those from 0 up


def by_rule(
    logits: Float[Array, "B N V"], tree: Tree, *, context: Context, draft_logits: Float[Array, "B N-1 V"] | None
) -> Int[Array, "B N"]:
    """The token after each accepted node, and `OFF_PATH` for the others. Filtered tokens have logits of -inf."""
    assert context.accept is not None
    rule = context.accept
    nodes, vocab = logits.shape[1:]

    def one_request(
        tree: Tree, ancestors: Array, logits: Array, drafts: Any, temperature: Array, words: Array
    ) -> Array:
        exists = jnp.arange(nodes) < tree.size
        is_sound = jnp.isfinite(logits.max(-1)) & ~jnp.isnan(logits).any(-1)
        target_probs = jnp.where((exists & is_sound)[:, None], _probs(logits, temperature), 0)
        draft_probs = None if drafts is None else jnp.where(exists[1:, None], _probs(drafts, temperature), 0)
        key = jax.random.wrap_key_data(words.view(jnp.uint32), impl="threefry2x32")
        if nodes == 1:  # not with the shared noise, on which earlier rounds' drafts have depended
            last, token = 0, jax.random.categorical(key, jnp.log(target_probs[0]))
        else:
            last, token = _checked(rule(tree._replace(logits=None), target_probs, draft_probs, key))

        is_valid = (last >= 0) & (last < tree.size) & (token >= 0) & (token < vocab)
        on_path = ancestors[jnp.where(is_valid, last, 0)]
        is_child = on_path & (tree.parents == jnp.arange(nodes)[:, None]) & (jnp.arange(nodes) > 0)
        choices = jnp.where(is_child.any(1), tree.tokens[is_child.argmax(1)], token)
        return jnp.where(on_path, jnp.where(is_valid & is_sound, choices, _FAILED), OFF_PATH).astype(jnp.int32)

    words = context.sampling.keys(context.lengths[:, None], _STREAM)[:, 0]
    return jax.vmap(one_request)(tree, tree.ancestors(), logits, draft_logits, context.sampling.temperature, words)


def path_of(choices: Int[Array, "B N"], sizes: Int[Array, "B"]) -> tuple[Int[Array, "B N"], Int[Array, "B"]]:
    """The accepted nodes from the root down, and their number. Parents come before their children in any tree."""
    on_path = (choices != OFF_PATH) & (jnp.arange(choices.shape[1]) < sizes[:, None])
    return jnp.argsort(~on_path, 1).astype(jnp.int32), on_path.sum(1)


def _probs(logits: Float[Array, "rows V"], temperature: Float[Array, ""]) -> Float[Array, "rows V"]:
    sampled = jax.nn.softmax(logits / jnp.where(temperature > 0, temperature, 1))
    return jnp.where(temperature > 0, sampled, jax.nn.one_hot(logits.argmax(-1), logits.shape[-1]))


def _checked(result: Any) -> tuple[Any, Any]:
    is_pair = isinstance(result, tuple | list) and len(result) == 2
    if not is_pair or any(jnp.ndim(x) or not jnp.issubdtype(jnp.result_type(x), jnp.integer) for x in result):
        raise ConfigError(f"accept must return two integers, a node and the token after it, not {result}")
    return result


def check_rule(rule: Any, *, vocab: int, rejection: bool) -> None:
    """Traces it once, so that a mistake shows before the weights are loaded."""

    def run() -> Any:
        tree = Tree(tokens=jnp.zeros(3, int), parents=jnp.zeros(3, int), scores=jnp.zeros(3), size=jnp.int32(3))
        return rule(tree, jnp.zeros((3, vocab)), jnp.zeros((2, vocab)) if rejection else None, jax.random.key(0))

    try:
        result = jax.eval_shape(run)
    except Exception as error:  # the user's code may raise anything
        raise ConfigError(f"accept cannot be traced by JAX: {error}") from error
    _checked(result)
