"""A record for each family of models. Nothing here imports torch. To add a family, write its module and list it."""

from dllm_runner.families.a2d import BD3LM, MDLM
from dllm_runner.families.bert import BERT
from dllm_runner.families.custom import CUSTOM
from dllm_runner.families.diffusion_gemma import DIFFUSION_GEMMA
from dllm_runner.families.dream import DREAM
from dllm_runner.families.fast_dllm_v2 import FAST_DLLM_V2
from dllm_runner.families.llada import LLADA, LLADA_MOE
from dllm_runner.families.llada2 import LLADA_2_0, LLADA_2_1, LLADA_2_2
from dllm_runner.families.nemotron import NEMOTRON
from dllm_runner.families.sdar import SDAR, SDAR_MOE
from dllm_runner.families.stable_diffcoder import STABLE_DIFFCODER

FAMILIES = {
    family.name: family
    for family in (
        LLADA,
        DREAM,
        BERT,
        SDAR,
        SDAR_MOE,
        MDLM,
        BD3LM,
        FAST_DLLM_V2,
        LLADA_MOE,
        LLADA_2_0,
        LLADA_2_1,
        LLADA_2_2,
        NEMOTRON,
        STABLE_DIFFCODER,
        DIFFUSION_GEMMA,
        CUSTOM,
    )
}
