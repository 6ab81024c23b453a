from model import train
from transformers import HfArgumentParser, TrainingArguments

(args,) = HfArgumentParser(TrainingArguments).parse_args_into_dataclasses()
train(args.learning_rate, args.weight_decay, args.output_dir)
