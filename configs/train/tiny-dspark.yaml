# For tests/data/conformance/targets/tiny-qwen3 and tests/data/conformance/train_prompts.jsonl, on a CPU.
version: 1
method: dspark
drafts: 7
layers: 2
taps: 2,5,7
markov_rank: 32
mask_token_id: 3

max_length: 160
max_new_tokens: 96
max_running_requests: 32

steps: 400
batch_size: 4
micro_batch_size: 4
anchors: 32
learning_rate: 0.004
