import argparse
from functools import partial

import transformers
from digits import load_arrays

parser = argparse.ArgumentParser()
parser.add_argument("--learning_rate", type=float, default=3e-4)
parser.add_argument("--max_steps", type=int, default=90)
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--output_dir", default="out")
parser.add_argument("--resume", action="store_true")
args = parser.parse_args()


class OverrideLearningRate(transformers.TrainerCallback):
    """Reapply the requested learning rate, which loading a checkpoint overwrites in the optimizer and scheduler."""

    def on_train_begin(self, training_args, state, control, optimizer, lr_scheduler, **kwargs):
        lr_scheduler.base_lrs = [training_args.learning_rate] * len(optimizer.param_groups)
        for group in optimizer.param_groups:
            group["lr"] = training_args.learning_rate


transformers.set_seed(args.seed)
x, x_val, y, y_val = load_arrays()
train, val = (
    [{"pixel_values": image.reshape(1, 8, 8), "labels": int(label)} for image, label in zip(*pair, strict=True)]
    for pair in ((x, y), (x_val, y_val))
)
sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
config = transformers.ViTConfig(image_size=8, patch_size=4, num_channels=1, num_labels=10, **sizes)
training_args = transformers.TrainingArguments(
    args.output_dir,
    learning_rate=args.learning_rate,
    lr_scheduler_type="constant",
    max_steps=args.max_steps,
    per_device_train_batch_size=32,
    per_device_eval_batch_size=128,
    eval_strategy="steps",
    eval_steps=10,
    save_total_limit=1,
    report_to="none",
    seed=args.seed,
)
model = transformers.ViTForImageClassification(config)
trainer = transformers.Trainer(
    model, training_args, train_dataset=train, eval_dataset=val, callbacks=[OverrideLearningRate()]
)
# By default ViT's weights are saved under their former names, which the Trainer skips when it resumes.
trainer.model.save_pretrained = partial(trainer.model.save_pretrained, save_original_format=False)
trainer.train(resume_from_checkpoint=args.resume)
