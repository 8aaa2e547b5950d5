task: written
dataset_path: json
dataset_kwargs: {data_files: tests/data/conformance/targets/tiny-llama/expected.json, field: cases}
test_split: train
output_type: generate_until
doc_to_text: question
doc_to_target: text
generation_kwargs: {until: [], max_gen_toks: 96, temperature: 0}
metric_list: [{metric: exact_match}]
