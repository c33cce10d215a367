description: TraDo-4B-Instruct with dynamic decoding
include: trado-4b-instruct
options:
  threshold: 0.9
tasks:
  gsm8k: {primary_metric: "exact_match,tolerant", published: 90.3}
  minerva_math500: {primary_metric: math_verify, published: 71.8}
