# For a GPU or TPU: the weights take about 20 GB. The draft proposes a block of 7 tokens in one pass.
version: 1
model_path: Qwen/Qwen3-8B
speculative_algorithm: DSPARK
speculative_draft_model_path: deepseek-ai/dspark_qwen3_8b_block7
context_length: 8192
