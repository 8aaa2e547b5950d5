"""A make-believe device that keeps tokens in pages, and so notices a page that is misused. Nothing is compiled."""

import dataclasses
import random
import types
from concurrent.futures import Future

import numpy as np

from specjax import SamplingParams, Shape
from specjax.engine import grammar_threads
from specjax.engine.inputs.grammar_states import Grammar
from specjax.engine.logprobs import LogprobLists
from specjax.engine.loop import EngineLoop
from specjax.engine.prediction import Prediction
from specjax.engine.request import Request
from specjax.engine.runner.menu import MixedPass, Processing, Program
from specjax.engine.runner.plan import Plan
from specjax.engine.runner.runner import Begun
from specjax.engine.runner.transfers import DraftedTrees, StepOutput
from specjax.engine.scheduler.windows import BLANK
from specjax.layers.cache import CacheConfig
from specjax.sampling.logprobs import Logprobs
from specjax.step.state import FAILED

SLOTS, STOP, NAN = 3, 0, 99  # a token that spoils its whole page


def next_token(text):
    return FAILED if NAN in text else hash(tuple(text)) % 23 if len(text) < 30 else 1


def logprob(text):
    return float("nan") if NAN in text else -float(hash(tuple(text)) % 1000)


def blank_output(rows, longest_run, positions):
    counts = np.zeros((3, rows), int)
    nothing = np.zeros((rows, positions, 0))
    logprobs = Logprobs(np.zeros((rows, positions)), nothing, nothing, nothing)
    return StepOutput(np.zeros((rows, longest_run), int), *counts, path=None, logprobs=logprobs)


def ready(output):
    return types.SimpleNamespace(wait=lambda: output)


class Device:
    """Runs each step as it is launched, from what its pages hold and the tables that it has been told of."""

    def __init__(self, plan):
        self.plan, self.costs, self.device = plan, dict.fromkeys(plan.decodes, 1.0), self
        self.token_seconds = 0.0
        self.begun = None
        self.pages = np.full((plan.ranks, plan.pool.pages, plan.pool.page_size), -1)
        self.newest = np.full(self.pages.shape[:2], -1)  # the position after which each page holds a recurrent state
        self.slid, self.windows = np.full((plan.ranks, plan.pool.window_pages, plan.pool.page_size), -1), {}
        self.roots, self.tables, self.luck, self.read = {}, {}, random.Random(0), 0

    def table(self, seq):
        self.tables[seq] = self.tables.get(seq, [])[: seq.num_described_pages] + seq.pages[seq.num_described_pages :]
        seq.num_described_pages = len(seq.pages)
        return self.tables[seq]

    def feed(self, seq, position, token):
        index, offset = divmod(position, self.plan.pool.page_size)
        assert index >= len(seq.cached_pages), "a cached page must not be written"
        page = self.pages[seq.rank, self.table(seq)[index]]
        if self.plan.turn_margin:
            assert not position or self.newest[seq.rank, self.table(seq)[(position - 1) // len(page)]] == position - 1
            self.newest[seq.rank, self.table(seq)[index]] = position
        page[slice(None) if token == NAN else offset] = token
        if seq.window:
            self.slide(seq, position, token)

    def slide(self, seq, position, token):
        """As sliding layers do. A page stands for its whole past, and what lies before the window is read too."""
        (start, entries), size, text = seq.window.take_changes(), self.plan.pool.page_size, self.text(seq, position + 1)
        table = self.windows[seq] = self.windows.get(seq, [])[:start] + entries
        assert table[position // size] != BLANK
        self.slid[seq.rank, table[position // size], position % size] = hash(tuple(text))
        for at, found in enumerate(self.slid[seq.rank, table].reshape(-1)[:position]):
            unseen = at <= position - self.plan.pool.window and table[at // size] == BLANK
            assert unseen or found == hash(tuple(text[: at + 1])) or NAN in text

    def text(self, seq, length):
        return self.pages[seq.rank, self.table(seq)].reshape(-1)[:length].tolist()

    def emit(self, seq, length):
        token = next_token(self.text(seq, length))
        ended = token in (STOP, FAILED) or length + 1 >= seq.request.limit
        self.roots[seq.rank, seq.slot] = None if ended else (length, token)
        return token

    def store_history(self, sequences):
        size = self.plan.pool.page_size
        for seq in sequences:  # an unfinished page has not been copied yet
            whole = seq.num_computed_tokens // size * size
            assert self.text(seq, whole) == seq.tokens[:whole]

    def copy_pages(self, copies):
        for rank, own in enumerate(copies):
            for source, destination in own:
                for array in (self.pages, self.newest):
                    array[rank, destination] = array[rank, source]

    def prefill(self, chunk):
        size, tiles, scoring = chunk.rows, chunk.tiles, chunk.is_scoring
        output = blank_output(self.plan.ranks * size, 1, self.plan.tile)
        assert sum(len(tile.tokens) for tile in tiles.values()) <= self.plan.chunk * self.plan.ranks
        for row, (seq, start, tokens, final) in tiles.items():
            assert self.scheduled(seq) and row // size == seq.rank and (scoring or not seq.needs_prompt_logprobs)
            self.read, end = self.read + len(tokens), start + len(tokens)
            for column, token in enumerate(tokens):
                self.feed(seq, start + column, token)
                output.logprobs.token[row, column] = logprob(self.text(seq, start + column + 1))
            if final and seq.request.needs_logits_processing:
                self.roots[seq.rank, seq.slot] = (end, seq.tokens[end])
            elif final:
                output.tokens[row] = self.emit(seq, end)
                output.num_emitted[row] = 1
        return ready(output if scoring else output._replace(logprobs=None))

    def begin(self, scheduled, chunk):
        program = scheduled.program
        assert self.begun is None and all(map(self.scheduled, scheduled.sequences.values()))
        rows = self.plan.ranks * program.batch
        chain = np.tile(np.arange(program.nodes), (rows, 1))
        trees = DraftedTrees(
            chain + self.luck.randint(1, 9), np.maximum(chain - 1, 0), np.full(rows, program.shape.nodes)
        )
        for row, given in scheduled.given.items():
            assert given.start == scheduled.sequences[row].request.length and not given.is_forced
            assert program.predicted and not scheduled.sequences[row].steps_in_flight
            trees.tokens[row, 1 : len(given.tokens) + 1] = given.tokens
            trees.size[row] = len(given.tokens) + 1
        trees.size[list(scheduled.undrafted)] = 1
        if chunk:
            assert chunk.mixed.can_run(program) and chunk.rows == chunk.mixed.tiles
            for rank in range(self.plan.ranks):
                nodes = sum(program.nodes for seq in scheduled.sequences.values() if seq.rank == rank)
                tokens = sum(len(tile.tokens) for tile in chunk.tiles.values() if tile.seq.rank == rank)
                assert nodes + tokens <= chunk.mixed.tokens
            assert not {tile.seq for tile in chunk.tiles.values()} & set(scheduled.sequences.values())
        self.begun = Begun(scheduled, trees, ready(trees) if program.nodes > 1 else None, chunk and self.prefill(chunk))
        return self.begun

    def finish(self, begun, masks):
        assert begun is self.begun
        self.begun = None
        scheduled, trees = begun.scheduled, begun.inputs
        longest = scheduled.program.longest_run
        output = blank_output(self.plan.ranks * scheduled.program.batch, longest, longest)
        for row, seq in scheduled.sequences.items():
            assert (row in scheduled.processed) == seq.request.needs_logits_processing
            nodes = trees.size[row] if self.scheduled(seq) else 0
            if seq.request.grammar:
                check_masks(seq, trees.tokens[row, :nodes].tolist(), masks.get(row, []))
                nodes = len(masks.get(row, []))
            run = nodes if seq.predicted_tokens else self.luck.randint(min(nodes, 1), nodes)
            for column in range(run):
                if root := self.roots[seq.rank, seq.slot]:
                    if column and seq.predicted_tokens and seq.predicted_tokens[column - 1] != root[1]:
                        break
                    self.feed(seq, *root)
                    output.tokens[row, column] = self.emit(seq, root[0] + 1)
                    output.num_emitted[row] = column + 1
                    output.num_accepted[row] = column
                    output.num_verified[row] = nodes
                    output.logprobs.token[row, column] = logprob(self.text(seq, root[0] + 1))
        return ready(output)

    def release(self):
        self.pages = None


class Listening(Grammar):
    """Allows every token. A mask's last word tells which text it was made for."""

    error = None

    def __init__(self):
        super().__init__(types.SimpleNamespace(end_ids=(), nothing=np.zeros(3, np.int32)))
        self.text = []

    def copy(self):
        raise NotImplementedError

    def allowed(self):
        return mask_after(self.text)

    def advance(self, token):
        self.text.append(token)

    push = advance

    def pop(self):
        self.text.pop()


def mask_after(text):
    return np.array([-1, -1, hash(tuple(text)) % 2**31], np.int32)


def check_masks(seq, chain, masks):
    request = seq.request
    if len(masks):
        assert not request.awaits_grammar and request.grammar.text == request.output and len(masks) <= len(chain)
        wanted = [mask_after(request.output + chain[1 : node + 1]) for node in range(len(masks))]
        np.testing.assert_array_equal(masks, wanted)


class HeldBack:
    """Stands for the grammars' threads. Work is done only when it is released."""

    def __init__(self, patch):
        self.waiting = []
        self.lanes = []
        patch.setattr(grammar_threads, "jobs", types.SimpleNamespace(Job=self.submit))
        patch.setattr(grammar_threads, "PATIENCE", 0)

    def submit(self, function, lane, client):
        self.lanes.append(lane)
        self.waiting.append((function, Future()))
        return types.SimpleNamespace(outcome=self.waiting[-1][1])

    def release(self, first=0):
        released = self.waiting[first:]
        del self.waiting[first:]
        for function, future in released:
            future.set_result(function())


def make_loop(page_size=4, steps=3, tokens=24, ranks=1, caching=True, window=0, spare=0, mixed=True, turn_margin=0):
    """With a `window`, sliding layers get the fewest pages that can serve, and `spare` more."""
    pool, shape = CacheConfig(SLOTS, tokens, tokens // page_size, page_size, window=window), Shape.chain(steps)
    pool = dataclasses.replace(pool, window_pages=window and 1 + pool.window_span(max(7, 2 * steps + 3)) + spare)
    program = Program.whole(SLOTS, shape)
    passes = [MixedPass(batch=SLOTS, nodes=shape.nodes, tokens=2 * shape.nodes + more, tiles=3) for more in (2, 9)]
    plan = Plan(
        pool=pool,
        chunk=7,
        tile=4,
        prefills=(2,),
        decodes=(program,),
        rejection=False,
        kernels="",
        ranks=ranks,
        caching=caching,
        processing=(Processing(requests=SLOTS, rows=SLOTS * 6),),
        scoring_tiles=1,
        predicting=(dataclasses.replace(program, predicted=5),),
        mixed=tuple(passes) if mixed else (),
        cheap_padding=3,
        turn_margin=turn_margin,
    )
    loop = EngineLoop(Device(plan))
    loop.runner.scheduled = loop.ranks.is_running
    return loop


def make_request(prompt, new, start=None, parts=None, grammar=None, **options):
    if start is not None:
        options |= {"return_logprob": True, "logprob_start_len": start}
    params = SamplingParams(**options, regex=".*" if grammar else None)
    request = Request(
        "", prompt, params, len(prompt) + new, 0, [STOP], on_reply=([] if parts is None else parts).append
    )
    request.grammar = grammar
    request.logprobs = None if start is None else LogprobLists(params, prompt, str)
    request.prediction = None if params.prediction is None else Prediction(params.prediction)
    return request


def continuation(prompt, count):
    text = list(prompt)
    for _ in range(count):
        text.append(max(next_token(text), 0))
    return text[len(prompt) :]


def finish(loop, *requests):
    for request in requests:
        loop.add(request)
    while loop.busy:
        loop.step()
