"""Fine-tune the top layers of a pretrained MiniLM as a few-shot text classifier, with the Transformers Trainer."""

import argparse
import csv

from transformers import AutoModelForSequenceClassification, AutoTokenizer, Trainer, TrainingArguments, set_seed

MODEL_NAME = "sentence-transformers/all-MiniLM-L6-v2"
CLASS_COUNT = 4
FROZEN_LAYER_COUNT = 4


def parse_args(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--learning-rate", type=float, default=2e-4)
    parser.add_argument("--weight-decay", type=float, default=0.01)
    parser.add_argument("--dropout", type=float, default=0.1)
    parser.add_argument("--batch-size", type=int, default=16)
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--seed", type=int, default=0)
    return parser.parse_args(argv)


def load_data():
    tokenizer = AutoTokenizer.from_pretrained(MODEL_NAME)
    with open("docstrings.csv", newline="", encoding="utf-8") as file:
        examples = [
            {**tokenizer(row["text"], truncation=True, padding="max_length", max_length=12), "label": int(row["label"])}
            for row in csv.DictReader(file)
        ]
    return examples[:96], examples[96:160]


def train(args, data):
    train_set, val_set = data
    set_seed(args.seed)
    model = AutoModelForSequenceClassification.from_pretrained(
        MODEL_NAME, num_labels=CLASS_COUNT, hidden_dropout_prob=args.dropout
    )
    model.bert.embeddings.requires_grad_(False)
    model.bert.encoder.layer[:FROZEN_LAYER_COUNT].requires_grad_(False)
    training_arguments = TrainingArguments(
        learning_rate=args.learning_rate,
        weight_decay=args.weight_decay,
        per_device_train_batch_size=args.batch_size,
        per_device_eval_batch_size=64,
        num_train_epochs=args.epochs,
        seed=args.seed,
        eval_strategy="epoch",
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        use_cpu=True,
    )
    Trainer(model, training_arguments, train_dataset=train_set, eval_dataset=val_set).train()


if __name__ == "__main__":
    train(parse_args(), load_data())
