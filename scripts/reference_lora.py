"""Writes tests/data/lora.npz: how PEFT saves two adapters for each of some models, and the merged models' results.

Run it from the repository's root in an environment of its own, with torch, transformers, pillow and peft:

    PYTHONPATH=. python scripts/reference_lora.py
"""

import json
import tempfile
from pathlib import Path

import numpy as np
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from reference_logits import AS_TRAINED
from safetensors.numpy import load_file, save_file
from transformers import AutoModelForCausalLM

from tests.support.adapters import NEW_TOKENS, draw_factors
from tests.support.checkpoints import FAMILIES, PROMPT, save_model
from tests.support.paths import DATA

RANDOM = ("phi3", "qwen3.5", "qwen3-next", "deepseek-v3", "glm-5.2", "minimax-m2", "gemma4-shared", "nemotron-h")
TRAINED = DATA / "conformance" / "targets" / "tiny-qwen3"
# We refuse the first two, and PEFT refuses the last.
LEFT_OUT = ("kv_b_proj", "lm_head", "mixer.out_proj")


def configs(model: torch.nn.Module) -> dict[str, LoraConfig]:
    linear = [name for name, module in model.named_modules() if isinstance(module, torch.nn.Linear)]
    every = [name for name in linear if not name.endswith(LEFT_OUT)]
    return {
        "all": LoraConfig(task_type="CAUSAL_LM", r=4, lora_alpha=8, target_modules=every, lora_dropout=0.1),
        "some": LoraConfig(
            task_type="CAUSAL_LM",
            r=3,
            lora_alpha=5,
            use_rslora=True,
            target_modules=["v_proj", "o_proj"],
            rank_pattern={"o_proj": 6},
            alpha_pattern={r"layers\.1\..*o_proj": 9},
        ),
    }


@torch.no_grad()
def results(folder: str, adapter: str, prompt: list[int]) -> dict[str, np.ndarray]:
    def base() -> torch.nn.Module:
        return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)

    with tempfile.TemporaryDirectory() as saved:
        get_peft_model(base(), configs(base())[adapter]).save_pretrained(saved, save_embedding_layers=False)
        config = json.loads(Path(saved, "adapter_config.json").read_text()) | {"base_model_name_or_path": "base"}
        file = Path(saved, "adapter_model.safetensors")
        shapes = {name: tensor.shape for name, tensor in load_file(file).items()}
        save_file(draw_factors(shapes, adapter), file)
        # The saved config shortens the names, and `down_proj` would then stand for the stacked experts too.
        merged = PeftModel.from_pretrained(base(), saved, config=configs(base())[adapter]).merge_and_unload().eval()
    tokens = list(prompt)
    for _ in range(NEW_TOKENS):
        logits = merged(torch.tensor([tokens]), use_cache=False).logits[0]
        tokens.append(int(logits[-1].argmax()))
    return {
        "saved": np.array(json.dumps({"config": config, "shapes": shapes}).encode()),
        "ids": np.array(tokens[len(prompt) :]),
        "logits": logits[::16, :97].numpy(),
    }


def main() -> None:
    arrays = {}
    with tempfile.TemporaryDirectory() as folder:
        cases = {
            name: (save_model(Path(folder, name), **FAMILIES[name] | AS_TRAINED.get(name, {})), PROMPT)
            for name in RANDOM
        }
        prompt = json.loads((TRAINED / "expected.json").read_text())["cases"][0]["prompt_ids"]
        for name, (model, own_prompt) in (cases | {TRAINED.name: (str(TRAINED), prompt)}).items():
            for adapter in ("all", "some"):
                arrays |= {f"{name}/{adapter}/{key}": x for key, x in results(model, adapter, own_prompt).items()}
    np.savez_compressed(DATA / "lora.npz", **arrays)


if __name__ == "__main__":
    main()
