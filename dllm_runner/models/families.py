from dllm_runner.families import BERT, DREAM, LLADA  # noqa: F401
from dllm_runner.families.family import Family  # noqa: F401
