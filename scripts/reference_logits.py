"""Writes transformers' results for the random models of tests/checkpoints.py to tests/data/families.npz.

Run it from the repository's root in an environment of its own, with torch, transformers and accelerate:

    PYTHONPATH=. python scripts/reference_logits.py
"""

import tempfile

import numpy as np
import torch
from transformers import AutoModelForCausalLM

from tests.checkpoints import FAMILIES, PROMPT, save_model

NEW_TOKENS = 40


@torch.no_grad()
def main() -> None:
    results = {}
    for name, options in FAMILIES.items():
        with tempfile.TemporaryDirectory() as folder:
            model = AutoModelForCausalLM.from_pretrained(save_model(folder, shards=3, **options), dtype=torch.float32)
        model = model.float()  # MXFP4 is dequantised to bfloat16, which holds it exactly
        tokens = list(PROMPT)
        for _ in range(NEW_TOKENS):
            logits = model(torch.tensor([tokens]), use_cache=False).logits[0]
            tokens.append(int(logits[-1].argmax()))
        results[f"{name}/ids"], results[f"{name}/logits"] = np.array(tokens[len(PROMPT) :]), logits[::4].numpy()
    np.savez_compressed("tests/data/families.npz", **results)


if __name__ == "__main__":
    main()
