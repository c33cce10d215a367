"""Train a masked language model for a few steps, and score it on the demo's quiz as it goes.

python examples/train_with_callback.py [MODEL]
"""

import sys

import transformers

from dllm_runner.integrations.trainer import EvaluationCallback

TEXTS = ["Paris is the capital of France.", "Bees make honey.", "A week has seven days.", "Ice is frozen water."]


def main(name: str = "answerdotai/ModernBERT-base") -> None:
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    rows = [{"input_ids": ids} for ids in tokenizer(TEXTS).input_ids]
    trainer = transformers.Trainer(
        model=transformers.AutoModelForMaskedLM.from_pretrained(name),
        args=transformers.TrainingArguments(
            "runs/training", max_steps=4, eval_strategy="steps", eval_steps=2, save_strategy="no", report_to="none"
        ),
        data_collator=transformers.DataCollatorForLanguageModeling(tokenizer, mlm_probability=0.5),
        train_dataset=rows,
        eval_dataset=rows,
        processing_class=tokenizer,
    )
    trainer.add_callback(
        EvaluationCallback("quiz_choice", trainer=trainer, limit=5, history_csv="runs/training/history.csv")
    )
    trainer.train()


if __name__ == "__main__":
    main(*sys.argv[1:])
