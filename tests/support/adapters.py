"""LoRA adapters under the names and with the configs that PEFT gave them. NumPy only, for scripts/reference_lora.py."""

import functools
import json
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from tests.support.checkpoints import draw
from tests.support.paths import DATA

NEW_TOKENS = 24


@functools.cache
def reference():
    return dict(np.load(DATA / "lora.npz"))


def draw_factors(shapes, adapter):
    return {name: x * np.float32(0.1 if "lora_B" in name else 1) for name, x in draw(shapes, adapter).items()}


def saved_by_peft(model, adapter):
    """Its config and its tensors."""
    saved = json.loads(reference()[f"{model}/{adapter}/saved"].item())
    return saved["config"], draw_factors({name: tuple(shape) for name, shape in saved["shapes"].items()}, adapter)


def save_adapter(folder, config, tensors):
    Path(folder).mkdir(parents=True, exist_ok=True)
    (folder / "adapter_config.json").write_text(json.dumps(config))
    save_file(tensors, folder / "adapter_model.safetensors")
    return str(folder)


def both_adapters(model, folder):
    """As `lora_paths` takes them."""
    return {name: save_adapter(folder / name, *saved_by_peft(model, name)) for name in ("all", "some")}
