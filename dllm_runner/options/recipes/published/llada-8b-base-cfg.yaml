description: LLaDA-8B-Base with guidance on the likelihood tasks, as its authors' script runs it
include: llada-8b-base
tasks:
  arc_challenge: {num_fewshot: 0, cfg_scale: 0.5, primary_metric: acc_norm, published: 47.9}
  hellaswag: {num_fewshot: 0, cfg_scale: 0.5, primary_metric: acc_norm, published: 72.5}
  truthfulqa_mc2: {num_fewshot: 0, cfg_scale: 2.0, primary_metric: acc, published: 46.4, task_version: 2}
  gpqa_main_n_shot: {num_fewshot: 5, cfg_scale: 0.5, primary_metric: acc, published: 26.1, task_version: 2}
  piqa: {num_fewshot: 0, cfg_scale: 0.5, primary_metric: acc_norm, published: 74.4}
