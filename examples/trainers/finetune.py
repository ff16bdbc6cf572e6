"""Fine-tunes MiniLM with Hugging Face's Trainer, to tell which module a line of documentation is from."""

import argparse
import hashlib
import inspect
import math
import os
import random

from transformers import (
    AutoModelForSequenceClassification,
    AutoTokenizer,
    Trainer,
    TrainingArguments,
    set_seed,
)

from hirsel.checkpoint import resumable

MODULES = (math, os, random, inspect)


def sentences() -> list[tuple[str, int]]:
    found = [
        (member.__doc__.strip().splitlines()[0], label)
        for label, module in enumerate(MODULES)
        for _, member in inspect.getmembers(module, inspect.isroutine)
        if member.__doc__
    ]
    random.Random(0).shuffle(found)
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--samples", type=int, default=300)
    parser.add_argument("--every", default="5m", help="how often to save")
    parser.add_argument("--output", default="finetuned")
    args = parser.parse_args()

    set_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    model = AutoModelForSequenceClassification.from_pretrained(args.model, num_labels=len(MODULES))
    data = [{**tokenizer(text), "label": label} for text, label in sentences()[: args.samples]]
    arguments = TrainingArguments(
        args.output,
        num_train_epochs=args.epochs,
        per_device_train_batch_size=4,
        logging_steps=10,
        report_to=[],
    )
    trainer = Trainer(model, arguments, train_dataset=data, processing_class=tokenizer)
    resumable(trainer, every=args.every)
    trainer.train()

    weights = hashlib.sha256()
    for parameter in model.parameters():
        weights.update(parameter.detach().cpu().numpy().tobytes())
    print(f"\nafter {trainer.state.global_step} steps the weights are {weights.hexdigest()[:16]}")


if __name__ == "__main__":
    main()
