"""What the server needs of an engine, with no device: the model says what a test tells it to."""

import asyncio

import transformers

from specjax.config.settings import Settings
from specjax.engine.histogram import Histogram
from specjax.engine.inputs.encode import encode, encode_chat
from specjax.engine.request import Request
from specjax.engine.stats import Stats
from tests.support.conformance import LLAMA


def tiny_tokenizer(markers=(), special=False):
    tokenizer = transformers.AutoTokenizer.from_pretrained(LLAMA)
    tokenizer.add_tokens(list(markers), special_tokens=special)
    return tokenizer


class ScriptedEngine:
    """Each request gets `runs`: a text or a list of ids for each step, or a function from its prompt's text to those.

    With `hold`, the last step waits for `finish`. A reply that is not cut by its limit ends for the reason `ending`.
    Steps come all at once, and a stream merges them, unless they are `paced`.
    """

    max_tokens = 2048
    failure = None

    def __init__(self, tokenizer=None):
        self.tokenizer = tokenizer or tiny_tokenizer()
        self.settings = Settings(model_path="scripted")
        self.generation_config = {}
        self.runs = ["a", "b"]
        self.hold = False
        self.paced = False
        self.ending = {"type": "stop", "matched": "."}
        self.cached_tokens = 0
        self.requests = []
        self._held = []

    @property
    def last_prompt(self):
        return self.tokenizer.decode(self.requests[-1].prompt)

    def chat_prompt(self, messages, **variables):
        return encode_chat(self.tokenizer, messages, self.max_tokens, **variables)

    def prepare(self, prompt, params, choice=0):
        ids = encode(self.tokenizer, prompt) if isinstance(prompt, str) else prompt
        limit = self.max_tokens if params.max_new_tokens is None else len(ids) + params.max_new_tokens
        return Request(id="r", prompt=ids, params=params, limit=limit, seed=0, choice=choice)

    def prepare_all(self, prompt, params, images=None):
        return [self.prepare(prompt, params, choice) for choice in range(params.n)]

    def submit(self, requests, on_reply):
        self.requests += requests
        if self.paced:
            self._pacing = asyncio.create_task(self._pace(requests, on_reply))
            return
        for index, request in enumerate(requests):
            *parts, last = self._parts(request)
            for part in parts:
                on_reply(index, part)
            self._held.append((request, lambda index=index, last=last: on_reply(index, last), last))
        if not self.hold:
            self.finish()

    def finish(self):
        while self._held:
            self._held.pop(0)[1]()

    def abort(self, requests):
        self._held = [held for held in self._held if held[0] not in requests]

    def close(self):
        self.failure = "the engine was closed"
        for *_, last in self._held:
            last["meta_info"]["finish_reason"] = {"type": "abort", "message": self.failure}
        self.finish()

    def stats(self):
        tables = {"finished": {}, "accepted_per_position": (), "step_tokens": Histogram([1]).read()}
        return Stats(**dict.fromkeys(Stats.__annotations__, 1) | tables)

    def info(self):
        sizes = {"context_length": 2048, "max_total_tokens": 2048, "max_images": 0}
        return {"speculative_algorithm": "NGRAM", "weight_version": "0", **sizes}

    async def _pace(self, requests, on_reply):
        for index, request in enumerate(requests):
            for part in self._parts(request):
                on_reply(index, part)
                for _ in range(8):  # turns of the server's loop, in which it sends the step
                    await asyncio.sleep(0)

    def _parts(self, request):
        runs = self.runs(self.tokenizer.decode(request.prompt)) if callable(self.runs) else self.runs
        limit = request.params.max_new_tokens
        if limit is None:
            limit = self.max_tokens - len(request.prompt)
        output = request.output
        sent = ""
        for step, run in enumerate(runs, 1):
            wanted = encode(self.tokenizer, run, special_tokens=False) if isinstance(run, str) else run
            ids = wanted[: limit - len(output)]
            output += ids
            meta = {
                "prompt_tokens": len(request.prompt),
                "completion_tokens": len(output),
                "cached_tokens": self.cached_tokens,
                "spec_accepted_drafts": len(ids) - 1,
                "finish_reason": None,
            }
            text = self.tokenizer.decode(output, skip_special_tokens=request.params.skip_special_tokens)
            if len(ids) < len(wanted):
                meta |= {"finish_reason": {"type": "length", "length": limit}, "e2e_latency": 1.0}
            elif step == len(runs):
                meta |= {"finish_reason": self.ending, "e2e_latency": 1.0}
            else:
                text = text.rstrip("\ufffd")  # a character may be unfinished
            yield {"text": text[len(sent) :], "output_ids": ids, "meta_info": meta}
            sent = text
            if meta["finish_reason"]:
                return
