"""Settles, before anything compiles, which programs the engine runs and how much memory its cache gets."""

import dataclasses
import functools
from dataclasses import dataclass

import jax

from specjax.config.settings import Settings
from specjax.drafters.base import Drafter
from specjax.drafters.graft import Grafted
from specjax.drafters.tree import Shape
from specjax.engine.runner import memory, menu
from specjax.engine.runner.kernel_report import describe_kernels
from specjax.engine.runner.menu import MixedPass, Processing, Program
from specjax.errors import ConfigError
from specjax.layers.cache import CacheConfig
from specjax.layers.recurrent import RecurrentConfig
from specjax.loading import resolve_backend
from specjax.models.vision.images import MAX_IMAGE_TOKENS, MAX_IMAGES
from specjax.rounding import cdiv
from specjax.sampling.metadata import Processor
from specjax.sampling.own_rule import Rule
from specjax.step.held import StagedCacheConfig
from specjax.step.pages import PageAxes, page_axes
from specjax.step.state import Pair

_SCORING_TILES = 8  # at most, in a prefill that returns logprobs: each token then takes a row of logits
PAGE_SIZES = {"cpu": 16, "gpu": 64, "tpu": 128}  # a TPU starts a DMA for each page
_GIVEN_TOKENS = 16  # at least, that the host can offer a request as drafts
_TURN_MARGIN = 32  # more than a chat template adds to open a reply
_MAX_SCRATCH = 1024  # keys that a draft may keep outside its cache while it grows a tree


@dataclass(frozen=True)
class Plan:
    pool: CacheConfig
    chunk: int  # prompt tokens in one step
    tile: int  # prompt tokens in one row
    prefills: tuple[int, ...]  # the row counts that prefill is compiled for, ascending
    decodes: tuple[Program, ...]  # by ascending batch
    rejection: bool
    kernels: str  # which kernels run, and why if not Pallas's
    ranks: int = 1  # each has a pool, and a batch in every step
    caching: bool = False  # whether there is a prefix cache
    processing: tuple[Processing, ...] = ()  # by ascending cost; none if logits cannot be processed
    scoring_tiles: int = 0  # the rows of the prefill that returns logprobs
    processors: tuple[tuple[str, Processor], ...] = ()
    encoders: tuple[int, ...] = ()  # the tokens of an image that the encoder is compiled for, ascending
    predicting: tuple[Program, ...] = ()  # those that also verify predictions, by ascending batch
    mixed: tuple[MixedPass, ...] = ()  # by ascending batch, nodes and tokens
    cheap_padding: int = 0  # empty rows of a mixed pass that cost less than a second pass
    page_axes: PageAxes | None = None  # if pages are copied, to keep a recurrent state where turns end
    turn_margin: int = 0  # then, the tokens before a prompt's end at which its state is kept
    accept: Rule | None = None  # the user's rule, in place of ours
    hidden_width: int = 0  # of the hidden states that come with logprobs, if any do

    @property
    def processor_names(self) -> list[str]:
        return [name for name, _ in self.processors]

    @property
    def reply_tokens(self) -> int:
        """In the ring of finished replies."""
        return self.pool.reply_tokens if isinstance(self.pool, StagedCacheConfig) else 0

    @property
    def adapter_names(self) -> tuple[str, ...]:
        return self.pool.adapter_names if isinstance(self.pool, StagedCacheConfig) else ()

    @property
    def given_tokens(self) -> int:
        """The most predicted or forced tokens that the host can offer a request as drafts."""
        return max(_GIVEN_TOKENS, self.predicting[0].predicted) if self.predicting else 0

    @functools.cached_property
    def fused(self) -> tuple[Program, ...]:
        """The rounds that are compiled whole: a lone request's are so short that each further launch would show."""
        return tuple(program for program in self.decodes if program.batch == 1)

    @functools.cached_property
    def staged(self) -> tuple[Program, ...]:
        """The rounds that are compiled in stages. A lone request that needs stages takes the next batch, if any."""
        larger = tuple(program for program in self.decodes if program.batch > 1)
        return larger or (self.decodes if self.processing else ())

    def options(self, requests: int, in_stages: bool = False) -> list[Program]:
        """The programs of the smallest batch that holds this many."""
        programs = self.staged if in_stages else self.decodes
        batch = next(program.batch for program in programs if program.batch >= requests)
        return [program for program in programs if program.batch == batch]


def make_plan(
    settings: Settings,
    pair: Pair,
    chip: jax.Device | None = None,
    free: memory.Free | None = None,
    *,
    accept: Rule | None = None,
) -> Plan:
    """For this machine, or for a chip that is not here and would have `free` memory."""
    platform = (chip or jax.local_devices()[0]).platform
    cpu = platform == "cpu"
    free = free or memory.measure(pair)
    slots = settings.max_running_requests or (8 if cpu else memory.default_slots(free))
    context = settings.context_length or pair.target.config.context_length
    chunk = min(settings.chunked_prefill_size or (128 if cpu else 2048), context * slots)
    tile = min(chunk, 32 if cpu else 64)
    if platform == "tpu" and chunk >= 1024 and not pair.target.config.parts(RecurrentConfig):
        tile *= 2  # each tile reads its context again, and a TPU multiplies more for a byte than a GPU does
    shapes = _shapes(settings, pair.drafter)
    decodes: tuple[Program, ...] = ()
    for batch in _buckets(slots, cpu):
        decodes += _options(settings, batch, shapes, cpu)
    prefills = _buckets(cdiv(chunk, tile), cpu)
    encoders = _encoders(settings, pair, cpu)
    rejection = settings.speculative_use_rejection_sampling
    predicting = () if settings.disable_logit_features or rejection else menu.predicting(decodes, cpu)
    widest = max(program.nodes for program in (*decodes, *predicting))
    nodes = max(program.budget for program in (*decodes, *predicting))
    by_grid = rejection or accept is not None  # either lays out a row of logits for every node
    processing = () if settings.disable_logit_features else menu.processing(slots, widest, rejection=by_grid, cpu=cpu)

    backend, reason = resolve_backend(settings.kernels, chip)
    page_size = settings.page_size or (pair.target.config.page_size or PAGE_SIZES[platform]) * settings.cp_size
    sketch = CacheConfig(slots=slots, context_length=context, pages=1, page_size=page_size, backend=backend)
    if encoders:
        sketch = dataclasses.replace(sketch, images=settings.max_images or MAX_IMAGES, image_rows=chunk + encoders[-1])
    sketch = StagedCacheConfig(
        **vars(sketch),
        tree_nodes=widest,
        node_rows=nodes,
        mask_rows=processing[-1].rows if processing else 1,
        rejection=rejection,
        reply_tokens=settings.speculative_graft_reply_tokens or 0,
        adapter_names=pair.target.adapter_names,
    )
    depth = max(program.shape.steps for program in decodes)
    if predicting:
        depth = max(depth, predicting[-1].predicted // 2)  # room is kept for two rounds, and these never overlap
    largest = memory.StepSizes(nodes=nodes, depth=depth, chunk=chunk)
    pool = memory.pool(settings, pair, sketch, step=largest, memory=free)
    if settings.fit_context_length and pool.pages * page_size < context:
        fitted = dataclasses.replace(settings, context_length=pool.pages * page_size, fit_context_length=False)
        return make_plan(fitted, pair, chip, free, accept=accept)
    stateless = not jax.tree.leaves(jax.eval_shape(lambda drafter: drafter.init(pool), pair.drafter))
    caching = not settings.disable_radix_cache and (stateless or pair.drafter.state_in_pages)
    has_long_pages = pair.target.config.parts(RecurrentConfig) and page_size > 2 * _TURN_MARGIN
    axes = page_axes(pair, pool) if caching and has_long_pages and not pool.window_pages else None
    return Plan(
        pool=pool,
        chunk=chunk,
        tile=tile,
        prefills=prefills,
        decodes=decodes,
        rejection=rejection,
        kernels=describe_kernels(settings.kernels, pair, pool, reason, tile=tile),
        ranks=settings.dp_size,
        caching=caching,
        page_axes=axes,
        turn_margin=_TURN_MARGIN if axes else 0,
        processing=processing,
        scoring_tiles=min(prefills[-1], _SCORING_TILES * 64 // max(tile, 64)) if processing else 0,
        encoders=encoders,
        predicting=predicting,
        mixed=menu.mixed_passes(decodes, chunk=chunk, tile=tile, cpu=cpu),
        cheap_padding=tile if cpu else 6 * min(tile, 64),
        accept=accept,
        hidden_width=pair.target.config.hidden_size if settings.enable_return_hidden_states else 0,
    )


def _options(settings: Settings, batch: int, shapes: tuple[Shape, ...], cpu: bool) -> tuple[Program, ...]:
    grafts = settings.speculative_graft_matches
    if settings.pinned:
        return (Program.whole(batch, Grafted.onto(shapes[0]) if grafts else shapes[0]),)
    options = menu.menu(batch, shapes, cpu)
    return tuple(menu.with_grafts(options, cpu) if grafts else options)


def _encoders(settings: Settings, pair: Pair, cpu: bool) -> tuple[int, ...]:
    vision = pair.target.config.vision
    if vision is None:
        return ()
    most = settings.max_image_tokens or (1024 if cpu else MAX_IMAGE_TOKENS)
    most = min(most, max(vision.pixels[1] // vision.side**2, 1))
    return (*(2**i for i in range(6, 14) if 2**i < most), most)


def _buckets(largest: int, cpu: bool) -> tuple[int, ...]:
    # Two rows cost an accelerator what four do. A CPU pays for padding, but also compiles slowly.
    sizes = [2**i for i in range(11) if i != 1 or (cpu and largest > 4)]
    return (*(size for size in sizes if size < largest), largest)


def _shapes(settings: Settings, drafter: Drafter) -> tuple[Shape, ...]:
    shapes = drafter.shapes()
    rejection = settings.speculative_use_rejection_sampling
    if type(drafter) is Drafter and (settings.pinned or rejection or settings.speculative_graft_matches):
        raise ConfigError("the speculative_* settings need speculative_algorithm or speculative_draft_model_path")
    if rejection and not drafter.has_logits:
        raise ConfigError(f"speculative_use_rejection_sampling needs draft logits, which {drafter.name} lacks")
    if settings.pinned:
        shape = drafter.pin(
            settings.speculative_num_steps, settings.speculative_eagle_topk, settings.speculative_num_draft_tokens
        )
        if drafter.has_logits and (shape.steps - 1) * shape.topk > _MAX_SCRATCH:
            raise ConfigError(f"a {shape} is too large: lower speculative_num_steps or speculative_eagle_topk")
        shapes = (shape,)
    elif rejection:
        shapes = tuple(dict.fromkeys(Shape.chain(shape.steps) for shape in shapes))
    if drafter.ids is not None and len(drafter.ids) < shapes[0].topk:
        raise ConfigError(f"the draft has only {len(drafter.ids)} ids: set speculative_eagle_topk to no more than that")
    return shapes
