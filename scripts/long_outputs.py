"""Measures the server's CPU time for each streamed token, at one output length and at ten times that.

    python scripts/long_outputs.py [flags of the server]

Without flags it serves a tiny model of the tests with no drafter, so that the host's share is as large as it can be.
"""

import statistics
import sys
from collections.abc import Callable

from soak import TINY, Body, Server, serve

LENGTH, REPEATS = 200, 3
FLAGS = [TINY, "--max-running-requests", "1", "--chunked-prefill-size", "32"]


def generate(length: int) -> Body:
    return {"text": "def", "sampling_params": {"max_new_tokens": length, "ignore_eos": True, "stop": "never said"}}


def chat(length: int) -> Body:
    return {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": length, "ignore_eos": True}


CASES: dict[str, tuple[str, Callable[[int], Body]]] = {
    "chat": ("/v1/chat/completions", chat),
    "/generate, cumulative": ("/generate", generate),
    "the same with 5 top logprobs": (
        "/generate",
        lambda n: generate(n) | {"return_logprob": True, "top_logprobs_num": 5},
    ),
}


def milliseconds(server: Server, route: str, body: Body) -> float:
    before = sum(server.process.cpu_times()[:2])
    for _ in server.lines(route, body | {"stream": True}):
        pass
    return 1000 * (sum(server.process.cpu_times()[:2]) - before)


if __name__ == "__main__":
    with serve(sys.argv[1:] or FLAGS) as server:
        for name, (route, body) in CASES.items():
            for length in (LENGTH, 10 * LENGTH):
                median = statistics.median(milliseconds(server, route, body(length)) for _ in range(REPEATS))
                print(f"{name}, {length} tokens: {median / length:.2f} ms a token", flush=True)
