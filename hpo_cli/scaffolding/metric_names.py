"""What the name of a metric says about its kind, its goal and its data split."""

import re
from typing import Literal

from hpo_cli.worker.metrics.matches import SPLIT_ALIASES

type Goal = Literal["minimize", "maximize"]

REWARD_PATTERN = r"rewards?|rew|returns?"
_TASK_SCORE_PATTERN = r"map(?:\d.*)?|ap\d*|m?iou|dice|(?:sacre)?bleu|rouge\w*|(?:ndcg|mrr)\d*|ssim|psnr"
LOSS_PATTERN = r"\w*loss|nll|perplexity|ppl|bpc|bpb|xent|crossentropy|elbo"
# Each pattern matches one token of a metric's name. The most likely objective comes first.
_GOAL_BY_PATTERN: dict[str, Goal] = {
    REWARD_PATTERN: "maximize",
    _TASK_SCORE_PATTERN: "maximize",
    rf"{LOSS_PATTERN}|r?msl?e|mae|l[12]|s?mape|m?error|err|wer|cer|fid|brier": "minimize",
    r"acc(?:uracy|1)?|\w*auc\w*|auroc|f1|r2|top1|prec1|score|mcc|matthews|kappa|qwk|exact": "maximize",
    r"f|(?:precision|recall|hits?)\d*|hr\d+|correlation|pearson|spearmanr?|success": "maximize",
}
EVALUATION_ONLY_PATTERN = re.compile(rf"{_TASK_SCORE_PATTERN}|score|f|wer|cer|fid")
"""Scripts seldom compute these on training data."""
# Tokens that mark a statistic or a hyperparameter, as in `best_acc` and `loss_scale`.
EXCLUDED_TOKENS = {
    *("best", "min", "max", "std", "stdv", "len", "length", "time", "runtime"),
    *("scale", "coef", "weight", "weights", "every", "threshold", "smoothing", "fn", "type"),
}
SPLIT_BY_TOKEN = {
    **SPLIT_ALIASES,
    "cv": "val",
    "oof": "val",
    "oob": "val",
    "validate": "val",
    "heldout": "val",
    "tr": "train",
    "va": "val",
    "te": "test",
}


def split_tokens(text: str) -> list[str]:
    words = re.sub(r"(?<=[A-Za-z][a-z])(?=[A-Z][a-z])", " ", text).lower()
    return re.split(r"[^a-z0-9]+", words.replace("@", "").replace("top-", "top"))


def has_token(text: str, pattern: str) -> bool:
    return any(re.fullmatch(pattern, token) for token in split_tokens(text))


def classify_name(name: str) -> tuple[int, Goal | None]:
    """Return the rank of the metric `name` among the known kinds, and its goal, which is None for an unknown kind."""
    for rank, (pattern, goal) in enumerate(_GOAL_BY_PATTERN.items()):
        if has_token(name, pattern):
            is_negated = has_token(name, "neg") and not has_token(name, "nll")  # As scikit-learn's scorers are.
            is_loss = has_token(name, LOSS_PATTERN) and not is_negated  # As in `dice_loss` and `reward_loss`.
            return (2, "minimize") if is_loss else (rank, "maximize" if is_negated else goal)
    return len(_GOAL_BY_PATTERN), None


def find_split(text: str) -> str | None:
    """Return the data split that `text` names. LightGBM's `valid_0` and XGBoost's `validation_0` name one too."""
    return next((SPLIT_BY_TOKEN[token] for token in split_tokens(text) if token in SPLIT_BY_TOKEN), None)
