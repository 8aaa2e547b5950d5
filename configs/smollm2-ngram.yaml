# What the server does with no flags. NGRAM needs no draft model: it proposes what followed earlier in the text.
version: 1
model_path: HuggingFaceTB/SmolLM2-360M-Instruct
speculative_algorithm: NGRAM
