version: 1
method: dspark
drafts: 7
layers: 2
taps: 2,5,7
markov_rank: 32
mask_token_id: 3
max_length: 160
max_new_tokens: 96
held_out: 64
max_running_requests: 32

steps: 600
batch_size: 4
micro_batch_size: 4
anchors: 16
learning_rate: 0.004
