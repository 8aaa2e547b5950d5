# For tests/data/conformance/targets/tiny-qwen3 and tests/data/conformance/train_prompts.jsonl, on a CPU.
version: 1
method: eagle3
drafts: 7
draft_vocab_size: 256

max_length: 160
max_new_tokens: 96
max_running_requests: 32

steps: 400
batch_size: 4
micro_batch_size: 4
anchors: 32
learning_rate: 0.004
