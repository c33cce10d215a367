"""Any masked language model of transformers, such as ModernBERT."""

from dllm_runner.families.family import Family

_TEMPLATE = (
    "{% for message in messages %}"
    "{% set tag = {'system': 'SYS', 'user': 'Question', 'assistant': 'Answer'}[message.role] %}"
    "{{ '[' ~ tag ~ ']\\n' ~ message.content | trim ~ '\\n[/' ~ tag ~ ']\\n\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '[Answer]\\n' }}{% endif %}"
)
BERT = Family(
    name="bert",
    opening="cls",
    closing="sep",
    eos=("sep", "pad"),
    end_of_turn=("\n[/Answer]", "[/Answer]"),
    chat_template=_TEMPLATE,
    chat_openings=("[SYS]\n", "[Question]\n"),
    can_cache=False,
)
