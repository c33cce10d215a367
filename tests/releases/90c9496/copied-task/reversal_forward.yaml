task: reversal_forward
custom_dataset: !function dllm_runner.tasks.reversal.load_pairs
test_split: test
output_type: generate_until
doc_to_text: !function dllm_runner.tasks.reversal.ask_next
doc_to_target: second
num_fewshot: 0
# As in LLaDA's own script.
generation_kwargs:
  until: []
  max_gen_toks: 28
  block_length: 28
  logits_eos_inf: true
  do_sample: false
metric_list:
  - metric: !function dllm_runner.tasks.reversal.contains
    aggregation: mean
    higher_is_better: true
metadata:
  version: 1.0
