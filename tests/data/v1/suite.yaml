version: 1
shape: qwen3-8b
context: 512
rows:
  - {name: prefill, prefill: true, context: 2048}
  - {name: tree, drafter: eagle3, steps: 5, topk: 4, nodes: 16, batch: 8, accept: 2}
  - {name: sampled, temperature: 0.7, top_k: 50, top_p: 0.9}
