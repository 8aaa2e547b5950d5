# python -m specjax.bench step --suite configs/bench/families.yaml --no-peer --rows NAMES
# An 80 GB card holds one shape at a time.
version: 1
context: 1024
rows:
  - {name: moe-plain, shape: qwen3-30b-a3b}
  - {name: moe-chain, shape: qwen3-30b-a3b, drafter: eagle3, steps: 3}
  - {name: moe-prefill-2k, shape: qwen3-30b-a3b, prefill: true, context: 2048}
  - {name: hybrid-plain, shape: qwen3.5-9b}
  - {name: hybrid-chain, shape: qwen3.5-9b, drafter: nextn, steps: 3}
  - {name: hybrid-prefill-2k, shape: qwen3.5-9b, prefill: true, context: 2048}
  - {name: gemma-plain, shape: gemma-4-31b}
  - {name: gemma-assistant, shape: gemma-4-31b, drafter: assistant, steps: 4}
