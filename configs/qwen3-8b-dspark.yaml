# For a GPU or TPU: the weights take about 20 GB. The draft proposes a block of 7 tokens in one pass.
version: 1
model_path: Qwen/Qwen3-8B
speculative_algorithm: DSPARK
speculative_draft_model_path: deepseek-ai/dspark_qwen3_8b_block7
context_length: 8192

# Sizes in the form of config.json, for `python -m specjax.compile`. The server does not read this.
shapes:
  target: &qwen3
    model_type: qwen3
    vocab_size: 151936
    hidden_size: 4096
    intermediate_size: 12288
    num_hidden_layers: 36
    num_attention_heads: 32
    num_key_value_heads: 8
    head_dim: 128
    max_position_embeddings: 40960
  draft:
    <<: *qwen3
    architectures: [Qwen3DSparkModel]
    num_hidden_layers: 5
    target_layer_ids: [1, 9, 17, 25, 33]
    block_size: 7
    mask_token_id: 151669
    markov_rank: 256
    enable_confidence_head: true
    confidence_head_with_markov: true
