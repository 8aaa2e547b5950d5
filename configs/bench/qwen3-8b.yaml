# python -m specjax.bench step --suite configs/bench/qwen3-8b.yaml --json results.json
version: 1
shape: qwen3-8b
context: 1024
rows:
  - {name: plain}
  - {name: dspark-chain, drafter: dspark}
  - {name: dflash-tree32, drafter: dflash, topk: 8, nodes: 32}
  - {name: dspark-tree32, drafter: dspark, topk: 8, nodes: 32}
  - {name: eagle3-tree, drafter: eagle3, steps: 5, topk: 4, nodes: 16}
  - {name: plain-b32, batch: 32}
  - {name: dspark-chain-b32, drafter: dspark, batch: 32}
  - {name: plain-32k, context: 32768}
  - {name: prefill-2k, prefill: true, context: 2048}
  # The cost of sampling: compare with plain and plain-b32.
  - {name: plain-sampled, temperature: 1, top_k: 50, top_p: 0.9}
  - {name: plain-b32-sampled, batch: 32, temperature: 1, top_k: 50, top_p: 0.9}
