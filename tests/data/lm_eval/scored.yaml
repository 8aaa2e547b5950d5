task: scored
dataset_path: json
dataset_kwargs: {data_files: tests/data/conformance/targets/tiny-llama/expected.json, field: cases}
test_split: train
output_type: loglikelihood
doc_to_text: question
doc_to_target: text
target_delimiter: ""
metric_list: [{metric: perplexity}, {metric: acc}]
