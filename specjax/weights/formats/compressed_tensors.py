"""`quant_method: compressed-tensors`, which llm-compressor writes."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from kernels_pallas.quantised import Code
from specjax.errors import ConfigError
from specjax.rounding import cdiv
from specjax.weights.checkpoint import Checkpoint
from specjax.weights.files import Read, Shape
from specjax.weights.formats import base
from specjax.weights.formats.base import Format, require
from specjax.weights.quantised import Scheme

_PACKINGS = (
    "mixed-precision", "float-quantized", "int-quantized", "naive-quantized", "pack-quantized", "nvfp4-pack-quantized",
    "mxfp4-pack-quantized", "mxfp8-quantized", "dense",
)  # fmt: skip
_CODES: dict[tuple[str, int], Code] = {
    ("float", 8): "e4m3",
    ("float", 4): "e2m1",
    ("int", 8): "int8",
    ("int", 4): "int4",
}


class CompressedTensors(Format):
    name = "compressed-tensors"

    def __init__(self, description: Mapping[str, Any]) -> None:
        if description.get("transform_config"):
            raise ConfigError(f"quantised as {self.name} with a transform_config, which is not supported")
        require(description.get("sparsity_config") or {}, "format", "dense", of=f"{self.name}, sparse")
        self.blocks: list[Shape] = []
        self.schemes = base.left_alone(description, "ignore")
        for group in (description.get("config_groups") or {}).values():
            require(group if group.get("format") else description, "format", *_PACKINGS, of=self.name)
            if group.get("weights"):
                scheme = self._read_group(group)
                self.schemes |= {"*" if target == "Linear" else target: scheme for target in group["targets"]}

    def _read_group(self, group: Mapping[str, Any]) -> Scheme:
        weights = group["weights"]
        kind = require(weights, "type", "int", "float", of=self.name)
        code = _CODES[kind, require(weights, "num_bits", 8, 4, of=self.name)]
        require(weights, "strategy", "tensor", "channel", "group", "tensor_group", "block", of=self.name)
        require(weights, "actorder", False, "weight", "static", of=self.name)
        block: Shape = (1, base.group_size(weights.get("group_size")))
        if weights.get("block_structure"):
            block = base.block_sides(weights["block_structure"], "block_structure")
        if block[1]:
            self.blocks.append(block)
        if code == "e2m1":
            return base.NVFP4 if block[1] == 16 else base.MXFP4
        activations = group.get("input_activations") or {}
        return Scheme(
            code,
            group=block[1],
            scale_dtype=base.E8M0 if (code, block) == ("e4m3", (1, 32)) else "bfloat16",
            zeros=not weights.get("symmetric", True),
            fp8_activations=code == "e4m3" and not block[1] and activations.get("type") == "float",
        )

    def read(self, checkpoint: Checkpoint) -> None:
        by_output = [own for own in self.schemes.values() if own and own.code == "e4m3" and not own.group]
        fp8_activations = bool(by_output) and all(scheme.fp8_activations for scheme in by_output)
        for module in checkpoint.stems(".weight_scale"):
            packed = f"{module}.weight_packed"
            if f"{module}.weight_shape" in checkpoint:
                code, codes, shape = _open_integers(checkpoint, module)
            else:
                code, codes, shape = base.open_codes(checkpoint, packed if packed in checkpoint else f"{module}.weight")
            divisor = f"{module}.weight_global_scale"
            stored = base.with_scales(
                checkpoint,
                f"{module}.weight_scale",
                code=code,
                codes=codes,
                shape=shape,
                blocks=self.blocks,
                overall=1 / base.one_value(checkpoint, divisor) if divisor in checkpoint else None,
                fp8_activations=fp8_activations,
            )
            zeros = _open_zeros(checkpoint, module, code)
            scheme = replace(stored.scheme, zeros=zeros is not None)
            checkpoint.define_codes(f"{module}.weight", replace(stored, scheme=scheme, zeros=zeros))


def _open_integers(checkpoint: Checkpoint, module: str) -> tuple[Code, Read, Shape]:
    outputs, inputs = map(int, checkpoint.open(f"{module}.weight_shape", (2,))(()).tolist())
    packed = f"{module}.weight_packed"
    bits = 8 if checkpoint.shapes.get(packed) == (outputs, cdiv(inputs, 4)) else 4
    words = checkpoint.open_as_stored(packed, (outputs, cdiv(inputs * bits, 32)), np.int32)
    return _CODES["int", bits], base.bytes_of(words), (outputs, inputs)


def _open_zeros(checkpoint: Checkpoint, module: str, code: Code) -> Read | None:
    """Packed codes have them packed too, but along the outputs."""
    name = f"{module}.weight_zero_point"
    if name not in checkpoint or code not in ("int4", "int8"):
        checkpoint.skip(name)  # float codes are symmetric
        return None
    grid = (*checkpoint.shapes[f"{module}.weight_scale"], 1)[:2]
    if checkpoint.dtype_of(name) == np.int8:
        plain = checkpoint.open_as_stored(name, checkpoint.shapes[f"{module}.weight_scale"])
        return lambda index: plain(()).reshape(grid)[index]
    bits = 4 if code == "int4" else 8
    words = checkpoint.open_as_stored(name, (cdiv(grid[0] * bits, 32), grid[1]), np.int32)
    return lambda index: base.signed(base.fields_of(words(()).T, bits), bits).T[: grid[0]][index]
