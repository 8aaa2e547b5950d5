"""Writes tests/data/smollm2_chat.json: transformers' greedy float32 replies. Needs torch, which specjax does not."""

import json
from pathlib import Path

import torch
import transformers

MODEL, MAX_TOKENS = "HuggingFaceTB/SmolLM2-360M-Instruct", 64
QUESTIONS = ("Write a Python function that checks whether a number is prime.", "Why is the sky blue?")


def main() -> None:
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    cases = []
    for question in QUESTIONS:
        messages = [{"role": "user", "content": question}]
        inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
        prompt = inputs["input_ids"][0].tolist()
        output = model.generate(**inputs, do_sample=False, max_new_tokens=MAX_TOKENS)[0, len(prompt) :].tolist()
        text = tokenizer.decode(output, skip_special_tokens=True)
        cases.append({"messages": messages, "prompt_ids": prompt, "output_ids": output, "text": text})
    source = f"transformers {transformers.__version__}, float32, greedy"
    reference = {"model": MODEL, "produced_with": source, "max_tokens": MAX_TOKENS, "cases": cases}
    (Path(__file__).parents[1] / "tests" / "data" / "smollm2_chat.json").write_text(json.dumps(reference) + "\n")


if __name__ == "__main__":
    main()
