# The shape of deepseek-ai/dspark_qwen3_8b_block7, for one 80 GB GPU. Its authors train on far more:
# 512 conversations a step, for 10 epochs of 1.3M prompts.
version: 1
model_path: Qwen/Qwen3-8B
method: dspark
drafts: 7
layers: 5
taps: 2,10,18,26,34
markov_rank: 256
mask_token_id: 151669

max_length: 4096
max_new_tokens: 3072
temperature: 0.6
skip_long_prompts: true
held_out: 256
max_running_requests: 128

steps: 10000
batch_size: 16
anchors: 512
learning_rate: 0.0006
eval_every: 250
checkpoint_every: 250
