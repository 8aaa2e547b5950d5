# For a GPU or TPU: the weights take about 17 GB. The shape is not pinned, so it follows the load.
version: 1
model_path: Qwen/Qwen3-8B
speculative_algorithm: EAGLE3
speculative_draft_model_path: AngelSlim/Qwen3-8B_eagle3
context_length: 8192
