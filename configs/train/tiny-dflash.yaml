# For tests/data/conformance/targets/tiny-qwen3 and tests/data/conformance/train_prompts.jsonl, on a CPU.
version: 1
method: dflash
drafts: 7
layers: 2
taps: 1,3,5,7
mask_token_id: 3

max_length: 160
max_new_tokens: 96
max_running_requests: 32

steps: 1200
batch_size: 4
micro_batch_size: 4
anchors: 32
learning_rate: 0.004
eval_every: 300
checkpoint_every: 300
