# python -m specjax.bench step --suite configs/bench/lora.yaml --no-peer
version: 1
shape: qwen3-8b
context: 1024
rows:
  - {name: plain}
  - {name: plain-lora, lora_rank: 16}
  - {name: dspark-chain, drafter: dspark}
  - {name: dspark-chain-lora, drafter: dspark, lora_rank: 16}
  - {name: plain-b32, batch: 32}
  - {name: plain-b32-lora, batch: 32, lora_rank: 16}
