"""Builds every config.json in a folder by shapes alone, and says which are refused and why.

    python scripts/build_configs.py FOLDER

A model comes with its MTP layer. A draft is built for a made-up Llama, of the width, vocabulary and depth that its own
config asks for.
"""

import argparse
import dataclasses
import functools
from pathlib import Path
from typing import Any

import jax

from specjax.drafters.detect import detect, load_drafter
from specjax.drafters.mtp import Mtp
from specjax.errors import ConfigError
from specjax.models.decoder import Decoder
from specjax.models.registry import naming, read_config, read_model
from specjax.weights.hub import read_json
from specjax.weights.source import RandomWeights


def target_of(draft: dict[str, Any]) -> dict[str, Any]:
    layer = draft.get("transformer_layer_config", draft)
    return {
        "model_type": "llama",
        "hidden_size": draft.get("target_hidden_size") or layer["hidden_size"],
        "vocab_size": layer["vocab_size"],
        "num_hidden_layers": draft.get("num_target_layers") or 96,  # or deep enough for any that it taps
        "intermediate_size": 64,
        "num_attention_heads": 1,
        "head_dim": 64,
    }


def build(config: dict[str, Any], name: str) -> None:
    def weights() -> RandomWeights:
        return RandomWeights(name, "bfloat16", "reference")

    if detect(config, weights()) == "STANDALONE":  # a language model
        target = read_model(config, name).build(weights())
        if target.config.mtp:
            Mtp(weights(), target)
        return
    with naming(name):
        keys = target_of(config)
    whole = read_config(keys, f"the target of {name}")
    target = Decoder(weights(), dataclasses.replace(whole, layer_configs=whole.layer_configs[:1]))
    target.config = whole  # a draft reads only its depth, so the other layers need not be built
    load_drafter(config, weights(), target)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="with a .json file for each model or draft")
    folder = parser.parse_args().folder
    files = sorted(folder.glob("*.json"))
    if not files:
        parser.error(f"{folder} holds no .json file")
    built = 0
    for file in files:
        try:
            config = read_json(file)
            jax.eval_shape(functools.partial(build, config, file.stem))
            built += 1
        except ConfigError as error:
            print(f"refused: {error}", flush=True)
    print(f"{built} of {len(files)} build")


if __name__ == "__main__":
    main()
