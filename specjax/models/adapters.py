"""Matches the modules of LoRA adapters to a target's matrices, which its family may have renamed and cut apart."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from specjax.errors import ConfigError
from specjax.layers import lora
from specjax.models.decoder import Decoder
from specjax.weights.checkpoint import Origin, short_name
from specjax.weights.peft import Factors
from specjax.weights.weight import Stored


def add_adapters(
    target: Decoder, adapters: Mapping[str, Mapping[str, Factors]], origins: Mapping[str, Origin | None]
) -> None:
    """`adapters` has, under each name, the factors of each module. `origins` are those of the target's checkpoint."""
    matrices = layer_matrices(target)
    matched = [_matched(name, modules, matrices, origins) for name, modules in adapters.items()]
    for prefix, layer in _adaptable(target).items():
        lora.attach(layer, prefix, matched)
    target.adapter_names = tuple(adapters)


def layer_matrices(target: Decoder) -> dict[str, Stored]:
    """Those that an adapter can change, by their full names."""
    return {
        prefix + matrix.name: matrix
        for prefix, layer in _adaptable(target).items()
        for _, matrices in lora.projections_in(layer)
        for matrix in matrices
    }


def _adaptable(target: Decoder) -> dict[str, Any]:
    """Modules, by what the names of their tensors start with."""
    layers = zip(target.stack.layers.prefixes, target.stack.layers, strict=True)
    return {f"{prefix}.": layer for prefix, layer in layers} | {"": target.per_layer_embed}


def _matched(
    adapter: str,
    modules: Mapping[str, Factors],
    matrices: Mapping[str, Stored],
    origins: Mapping[str, Origin | None],
) -> dict[str, Factors]:
    """The factors of each of the target's matrices that the adapter changes."""
    module_of = {f"{short_name(module)}.weight": module for module in modules}
    if len(module_of) < len(modules):
        raise ConfigError(f"adapter {adapter} holds a module twice, under different prefixes")
    unplaced = {module: np.ones(len(factors.up), bool) for module, factors in modules.items()}  # rows of `up`
    found = {}
    for name, matrix in matrices.items():
        origin = origins.get(name, Origin(name, np.arange(matrix.shape[0]), matrix.shape[0]))
        if origin is None or origin.name not in module_of:
            continue
        module = module_of[origin.name]
        down, up = modules[module]
        if (len(up), down.shape[1]) != (origin.height, matrix.shape[1]):
            raise ConfigError(
                f"adapter {adapter} is for another model: its {module} is {len(up)} by {down.shape[1]}, "
                f"and the target's {origin.height} by {matrix.shape[1]}"
            )
        found[name] = Factors(down, up[origin.rows])
        unplaced[module][origin.rows] = False
    for module, rows in unplaced.items():
        if rows.any():
            raise ConfigError(
                f"adapter {adapter} changes {module}, which is none of the projections in the target's layers that "
                "can take one; merge the adapter instead"
            )
    return found
