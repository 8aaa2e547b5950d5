"""The host's loop over a make-believe device that keeps tokens in pages, and so notices a page that is shared."""

import random

import numpy as np
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule

from specjax import SamplingParams, Shape
from specjax.engine.core import Core
from specjax.engine.plan import Plan, Program
from specjax.engine.request import Request
from specjax.models.cache import Pool

SLOTS, STOP = 3, 0


def next_token(text):
    return hash(tuple(text)) % 23


class Device:
    """Runs each step as it is launched, from what its pages hold."""

    def __init__(self, plan):
        self.plan, self.costs = plan, dict.fromkeys(plan.decodes, 1.0)
        self.pages, self.roots, self.luck = np.full((plan.pool.pages, plan.pool.page_size), -1), {}, random.Random(0)

    def feed(self, seat, position, token):
        self.pages[seat.pages[position // self.plan.pool.page_size], position % self.plan.pool.page_size] = token

    def emit(self, seat, length):
        token = next_token(self.pages[seat.pages].reshape(-1)[:length].tolist())
        self.roots[seat.slot] = None if token == STOP or length + 1 >= seat.request.limit else (length, token)
        return token

    def prefill(self, tiles):
        assert len(tiles) <= self.plan.prefills[-1] and sum(len(tile.tokens) for tile in tiles) <= self.plan.chunk
        rows = []
        for seat, start, tokens, final in tiles:
            for position, token in enumerate(tokens, start):
                self.feed(seat, position, token)
            rows.append([1, self.emit(seat, start + len(tokens))] if final else [0, 0])
        return np.array(rows)

    def decode(self, program, seats):
        rows = np.zeros((program.batch, program.shape.steps + 2), int)
        for row, seat in zip(rows, seats, strict=False):
            for _ in range(self.luck.randint(1, program.shape.steps + 1)):
                if root := self.roots[seat.slot]:
                    self.feed(seat, *root)
                    row[0] += 1
                    row[row[0]] = self.emit(seat, root[0] + 1)
        return rows


class Serving(RuleBasedStateMachine):
    @initialize(page_size=st.sampled_from([1, 3, 8]), steps=st.integers(0, 5))
    def start(self, page_size, steps):
        pool = Pool(SLOTS, 24, 24 // page_size, page_size)
        self.core = Core(Device(Plan(pool, 7, 4, (2,), (Program.whole(SLOTS, Shape.chain(steps)),), False, "")))
        self.streamed = {}

    @rule(prompt=st.lists(st.integers(1, 9), min_size=1, max_size=10), new=st.integers(0, 14))
    def arrive(self, prompt, new):
        parts = []
        request = Request("", prompt, SamplingParams(), len(prompt) + new, 0, [STOP], on_reply=parts.append)
        self.streamed[request] = parts
        self.core.add(request)

    @rule(which=st.integers(0, 40))
    def abort(self, which):
        for request in list(self.streamed)[which : which + 1]:
            self.core.abort(request, "")

    @rule(steps=st.integers(1, 4))
    def run(self, steps):
        for _ in range(steps):
            self.core.step()

    @invariant()
    def every_page_has_one_owner(self):
        scheduler = self.core.scheduler
        held = [page for seat in scheduler.seats.values() for page in seat.pages]
        assert sorted(held + scheduler.free_pages) == list(range(scheduler.pool.pages))

    def teardown(self):
        if not hasattr(self, "core"):
            return
        for _ in range(40 * len(self.streamed) + 1):
            self.core.step()
        assert not self.core.busy
        self.every_page_has_one_owner()
        for request, parts in self.streamed.items():
            text = list(request.prompt)
            while len(text) < request.limit and text[-1] != STOP:
                text.append(next_token(text))
            wanted, output = text[len(request.prompt) :], [token for part in parts for token in part["output_ids"]]
            assert output == (wanted[: len(output)] if request.finish_reason["type"] == "abort" else wanted)
            assert [bool(part["meta_info"]["finish_reason"]) for part in parts] == [False] * (len(parts) - 1) + [True]


TestServing = Serving.TestCase
TestServing.settings = settings(max_examples=80, stateful_step_count=40, deadline=None, derandomize=True)
