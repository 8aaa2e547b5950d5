# For eight or more chips: the weights take about 143 GB. Add --dp-size for each further eight.
version: 1
model_path: meta-llama/Llama-3.3-70B-Instruct
speculative_algorithm: EAGLE3
speculative_draft_model_path: yuhuili/EAGLE3-LLaMA3.3-Instruct-70B
context_length: 8192
tp_size: 8

# Sizes in the form of config.json, for `python -m specjax.compile`. The server does not read this.
# The draft's have not been compared with its published file: remove `draft` to have that read from the Hub.
shapes:
  target:
    model_type: llama
    vocab_size: 128256
    hidden_size: 8192
    intermediate_size: 28672
    num_hidden_layers: 80
    num_attention_heads: 64
    num_key_value_heads: 8
    max_position_embeddings: 131072
  draft:
    model_type: llama
    vocab_size: 128256
    draft_vocab_size: 32000
    hidden_size: 6144
    target_hidden_size: 8192
    intermediate_size: 16384
    num_hidden_layers: 1
    num_attention_heads: 48
    num_key_value_heads: 8
