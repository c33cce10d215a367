"""LLaDA-8B-Instruct with its published decoding settings, on the OpenCompass prompts that its authors used.

opencompass examples/opencompass_llada.py -w outputs/llada
"""

from mmengine.config import read_base

from dllm_runner.integrations.opencompass import DiffusionModel

with read_base():  # Whatever is imported here can be used below.
    from opencompass.configs.datasets.ARC_c.ARC_c_gen_1e0de5 import ARC_c_datasets
    from opencompass.configs.datasets.gsm8k.gsm8k_gen_1d7fe4 import gsm8k_datasets
    from opencompass.configs.datasets.hellaswag.hellaswag_gen_6faab5 import hellaswag_datasets
    from opencompass.configs.datasets.humaneval.humaneval_gen_8e312c import humaneval_datasets
    from opencompass.configs.datasets.IFEval.IFEval_gen_353ae7 import ifeval_datasets
    from opencompass.configs.datasets.math.math_0shot_gen_11c4b5 import math_datasets
    from opencompass.configs.datasets.mbpp.mbpp_gen_830460 import mbpp_datasets
    from opencompass.configs.datasets.mmlu.mmlu_gen_a484b3 import mmlu_datasets
    from opencompass.configs.datasets.mmlu_pro.mmlu_pro_0shot_cot_gen_08c1de import mmlu_pro_datasets
    from opencompass.configs.summarizers.groups.mmlu import mmlu_summary_groups
    from opencompass.configs.summarizers.groups.mmlu_pro import mmlu_pro_summary_groups

# Each of the recipe's entries, and the data sets that it decodes. Delete the lines that you do not need.
model_dataset_combinations = [
    {
        "models": [
            {
                "type": DiffusionModel,
                "path": "GSAI-ML/LLaDA-8B-Instruct",
                "recipe": "llada-8b-instruct",
                "recipe_task": entry,
                "abbr": f"llada-{entry}",
                "summarizer_abbr": "llada-8b-instruct",
                "max_out_len": 512,
                "batch_size": 64,  # The engine fits these into as many passes as it needs.
                "run_cfg": {"num_gpus": 1},
            }
        ],
        "datasets": members,
    }
    for entry, members in [
        ("mmlu_letter", mmlu_datasets),
        ("mmlu_pro", mmlu_pro_datasets),
        ("hellaswag_letter", hellaswag_datasets),
        ("arc_challenge_letter", ARC_c_datasets),
        ("gsm8k_cot", gsm8k_datasets),
        ("minerva_math", math_datasets),
        ("humaneval_chat", humaneval_datasets),
        ("mbpp_instruct", mbpp_datasets),
        ("ifeval", ifeval_datasets),
    ]
]
models = [model for combination in model_dataset_combinations for model in combination["models"]]
datasets = [dataset for combination in model_dataset_combinations for dataset in combination["datasets"]]
summarizer = {"summary_groups": mmlu_summary_groups + mmlu_pro_summary_groups}
