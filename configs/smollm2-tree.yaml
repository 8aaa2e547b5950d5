# A smaller model of the same family drafts a tree. This shows the method on any machine; a draft that is over a
# third of the target's size costs too much to be fast.
version: 1
model_path: HuggingFaceTB/SmolLM2-360M-Instruct
speculative_algorithm: STANDALONE
speculative_draft_model_path: HuggingFaceTB/SmolLM2-135M-Instruct

# Any of these three pins the shape. Without them, the engine picks one for each step.
speculative_num_steps: 4
speculative_eagle_topk: 4
speculative_num_draft_tokens: 16 # counting the root

max_running_requests: 1 # fewer programs to compile
