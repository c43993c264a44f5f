"""Fine-tune FLAN-T5 to rewrite dates, with an ordinary script for Trainer and DeepSpeed."""

import random
from dataclasses import dataclass
from datetime import date, timedelta

import numpy as np
from transformers import (
    AutoModelForSeq2SeqLM,
    AutoTokenizer,
    DataCollatorForSeq2Seq,
    EvalPrediction,
    HfArgumentParser,
    PreTrainedTokenizerBase,
    Seq2SeqTrainer,
    Seq2SeqTrainingArguments,
)

SPELLINGS = ("%B %d, %Y", "%d %b %Y", "%A, %d %B %Y")


@dataclass
class TaskArguments:
    model: str = "google/flan-t5-small"
    train_size: int = 2000
    eval_size: int = 32


def make_examples(tokenizer: PreTrainedTokenizerBase, count: int) -> list[dict[str, list[int]]]:
    """Pairs such as "March 05, 2021" and "2021-03-05", each of another day."""
    generator = random.Random(0)
    days = [date(1950, 1, 1) + timedelta(n) for n in generator.sample(range(30_000), count)]
    prompts = [f"Rewrite the date: {day.strftime(generator.choice(SPELLINGS))}" for day in days]
    return [
        dict(tokenizer(prompt, text_target=day.isoformat()))
        for prompt, day in zip(prompts, days, strict=True)
    ]


def main(argv: list[str] | None = None) -> dict[str, float]:
    # The arguments come before the model, so that stage 3 shards it as it loads.
    parser = HfArgumentParser([TaskArguments, Seq2SeqTrainingArguments])
    parser.set_defaults(predict_with_generate=True, generation_max_length=12)
    task, arguments = parser.parse_args_into_dataclasses(argv)
    tokenizer = AutoTokenizer.from_pretrained(task.model)
    model = AutoModelForSeq2SeqLM.from_pretrained(task.model)
    examples = make_examples(tokenizer, task.eval_size + task.train_size)

    def exact_match(result: EvalPrediction) -> dict[str, float]:
        generated, wanted = (
            tokenizer.batch_decode(
                np.where(ids < 0, tokenizer.pad_token_id, ids), skip_special_tokens=True
            )
            for ids in (result.predictions, result.label_ids)
        )
        return {"exact_match": float(np.mean(np.array(generated) == np.array(wanted)))}

    trainer = Seq2SeqTrainer(
        model,
        arguments,
        data_collator=DataCollatorForSeq2Seq(tokenizer),
        train_dataset=examples[task.eval_size :],
        eval_dataset=examples[: task.eval_size],
        processing_class=tokenizer,
        compute_metrics=exact_match,
    )
    trainer.train(resume_from_checkpoint=arguments.resume_from_checkpoint)
    trainer.save_model()
    return trainer.evaluate()


if __name__ == "__main__":
    main()
