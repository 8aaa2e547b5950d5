"""Times the training step on random weights: tokens a second, peak memory, and its share of the matrix rate."""

import argparse
import math
import time
from typing import Any

import jax
import numpy as np
from tqdm.auto import trange

from specjax import loading
from specjax.bench import floor, report
from specjax.bench.shapes import TARGETS, random_target
from specjax.layers.attention import AttentionConfig
from specjax.models.config import ModelConfig
from specjax.training import design, drafter_spec
from specjax.training.rows import Conversation, Packed
from specjax.training.settings import TrainSettings
from specjax.training.step import Trainer
from specjax.weights.source import RandomWeights

_METHODS = ("EAGLE3", "DFLASH", "DSPARK")  # whose FLOPs are counted here


def row_flops(spec: drafter_spec.DrafterSpec, target: ModelConfig, tokens: int, anchors: int) -> dict[str, float]:
    """The necessary work for one row. What is recomputed, masked or computed twice does not count.

    A weight costs 2 FLOPs a row forward, 2 for its own gradient and 2 for its input's.
    """

    def size(*parts: str) -> int:
        return sum(math.prod(shape) for name, shape in spec.shapes.items() if any(p in name for p in parts))

    drafts = anchors * spec.drafts
    heads = target.parts(AttentionConfig)[0]
    width = heads.num_heads * heads.head_dim
    layer = target.hidden_size * (2 * width + 2 * heads.num_kv_heads * heads.head_dim + 3 * target.intermediate_size)
    head = size("lm_head") or target.vocab_size * target.hidden_size
    attention = 4 * width * tokens / 2  # for one query, which sees half of the row on average
    return {
        "target": tokens * target.layers * (2 * layer + attention),
        "target's head": 0 if spec.method == "DFLASH" else 2 * head * min(tokens, drafts),
        "draft's context": tokens * (4 * size("fc.") + 6 * size("k_proj", "v_proj")),
        "draft's layers": drafts * (6 * size("_proj") + 3 * attention * spec.config["num_hidden_layers"]),
        "draft's heads": drafts * ((6 if spec.method == "EAGLE3" else 4) * head + 6 * size("markov_w2")),
    }


def _measure(settings: TrainSettings) -> dict[str, Any]:
    shape = settings.model_path
    dtype = loading.resolve_dtype(settings.dtype)
    tokens = settings.max_length
    target = random_target(shape, dtype, "reference")
    spec = design.designed(settings, TARGETS[shape], 0)
    own = design.target_tensors(RandomWeights(shape, dtype, "reference"), target.config)
    tensors = design.first_tensors(spec, own, np.ones(target.config.vocab_size), 0)
    trainer = Trainer(settings, spec, target, tensors)
    ids = np.random.default_rng(0).integers(target.config.vocab_size, size=(settings.batch_size, tokens))
    packed = Packed([Conversation(row, 1) for row in ids], tokens)
    state = trainer.start(tensors)
    seconds = []
    for step in trange(settings.steps, desc="Timing"):
        start = time.perf_counter()
        state, metrics = trainer.step(state, *packed.batch(step, settings.batch_size, settings.anchors))
        seconds.append(time.perf_counter() - start)
    row = float(np.median(seconds[1:])) / settings.batch_size  # the first step compiles
    flops = row_flops(spec, target.config, tokens, settings.anchors)
    return {
        "tokens_per_second": tokens / row,
        "flops_per_second": sum(flops.values()) / row,
        "peak_bytes": (jax.devices()[0].memory_stats() or {}).get("peak_bytes_in_use"),
        "row_flops": flops,
        "loss": metrics["loss"],
    }


def main(prog: str, description: str, argv: list[str]) -> None:
    parser = argparse.ArgumentParser(prog, description=description, allow_abbrev=False)
    parser.add_argument("--shape", default="qwen3-8b", choices=TARGETS)
    parser.add_argument("--method", default="DSPARK", type=str.upper, choices=_METHODS)
    parser.add_argument("--tokens", type=report.count, default=4096, help="in a row (default: 4096)")
    parser.add_argument("--anchors", type=report.count, default=512, help="in a row (default: 512)")
    parser.add_argument("--batch-size", type=report.count, default=8, help="rows in a step, one at a time (default: 8)")
    parser.add_argument("--steps", type=report.count, default=5, help="timed steps (default: 5)")
    parser.add_argument("--dtype", default="auto", choices=("auto", "bfloat16", "float32"))
    parser.add_argument("--json", type=report.output_file, help="write the results here")
    args = parser.parse_args(argv)
    same = {name: getattr(args, name) for name in ("method", "anchors", "batch_size", "dtype")}
    settings = TrainSettings(
        model_path=args.shape, data="random", output="none", max_length=args.tokens, steps=args.steps + 1, **same
    )
    loading.prepare_jax()
    result = _measure(settings)
    dtype = loading.resolve_dtype(args.dtype)
    rate = floor.measure_ceilings(dtype).flops_per_second  # afterwards, so that its arrays are not in the peak
    result |= {"device": report.device_name(), "matrix_rate": rate, "share": result["flops_per_second"] / rate}

    print(f"{result['device']}, {dtype}, random weights, {rate / 1e12:.2f} TFLOP/s measured")
    name = f"{args.shape}, {args.method}, {args.tokens} tokens"
    peak = result["peak_bytes"]
    row = (name, result["tokens_per_second"], peak and peak / 1e9, f"{result['share']:.0%}")
    report.print_table(("training", "tokens/s", "peak GB", "share of the matrix rate"), [row])
    report.write_json(args.json, result)
