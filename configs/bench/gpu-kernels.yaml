# python -m specjax.bench step --suite configs/bench/gpu-kernels.yaml --no-peer --kernels portable
version: 1
shape: qwen3-8b
context: 1024
rows:
  - {name: plain}
  - {name: plain-8k, context: 8192}
  - {name: plain-b32, batch: 32}
  - {name: dspark-chain, drafter: dspark}
  - {name: prefill-2k, prefill: true, context: 2048}
