description: TraDo-8B-Instruct with dynamic decoding
include: trado-8b-instruct
options:
  threshold: 0.9
tasks:
  gsm8k: {primary_metric: "exact_match,tolerant", published: 91.2}
  minerva_math500: {primary_metric: math_verify, published: 75.5}
