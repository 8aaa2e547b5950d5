# A bounded run on a CPU, for a few hundred prompts. A useful drafter needs far more prompts and steps.
version: 1
model_path: HuggingFaceTB/SmolLM2-135M-Instruct
method: eagle3
drafts: 3
draft_vocab_size: 2048

max_length: 160
max_new_tokens: 96
skip_long_prompts: true
held_out: 20
max_running_requests: 8

steps: 300
batch_size: 1
anchors: 96
learning_rate: 0.001
eval_every: 100
checkpoint_every: 100
