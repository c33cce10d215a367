include: dream_countdown.yaml
task: dream_countdown5
generation_kwargs:
  until: ["\n"]
  max_gen_toks: 64  # Four equations do not fit in 32.
  do_sample: false
  top_p: 1
  add_bos_token: false
metadata:
  version: 1.0
  paper_protocol:
    scoring: dream_countdown
    data: DreamLM/Dream/eval/data/cd5_test.jsonl
    examples: 8
