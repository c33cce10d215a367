"""What sets each family of models apart, without torch. To add one, write its module and list it here."""

from dllm_runner.families.bert import BERT
from dllm_runner.families.dream import DREAM
from dllm_runner.families.llada import LLADA

FAMILIES = {family.name: family for family in (LLADA, DREAM, BERT)}
