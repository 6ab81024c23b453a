"""The data files and the pretrained model that the scripts in wall_clock_tasks/ read."""

import ast
import csv
import random
import shutil
import sysconfig
from pathlib import Path

from harness import REPOSITORY_ROOT

_PRETRAINED_MODEL = "sentence-transformers/all-MiniLM-L6-v2"
_CLASS_PACKAGES = ("asyncio", "email", "logging", "unittest")
_EXAMPLES_PER_CLASS = 40


def prepare_data(script_name, directory):
    """Write the files that `script_name` reads into `directory`. The other scripts generate their data."""
    if script_name == "pytorch_cnn":
        shutil.copy(REPOSITORY_ROOT / "hpo_cli/mnist/sample.npz", directory / "mnist.npz")
    elif script_name == "transformers_finetune":
        _write_docstring_dataset(directory)
        _download_pretrained_model()


def _write_docstring_dataset(directory):
    """Write docstrings.csv: first lines of standard-library docstrings, labelled by package, in interleaved classes."""
    texts_by_label = [
        random.Random(0).sample(_collect_docstring_lines(package), _EXAMPLES_PER_CLASS) for package in _CLASS_PACKAGES
    ]
    with (directory / "docstrings.csv").open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file)
        writer.writerow(["label", "text"])
        for texts in zip(*texts_by_label, strict=True):
            writer.writerows(enumerate(texts))


def _download_pretrained_model():
    """Put the model in the Hugging Face cache, so that the timed runs can be offline."""
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    for file_name in ("config.json", "tokenizer_config.json", "tokenizer.json", "model.safetensors"):
        if not try_to_load_from_cache(_PRETRAINED_MODEL, file_name):
            hf_hub_download(_PRETRAINED_MODEL, file_name)


def _collect_docstring_lines(package):
    """Return the distinct first lines of the docstrings of the functions and classes in `package`, sorted."""
    lines = set()
    for path in Path(sysconfig.get_path("stdlib"), package).glob("*.py"):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef) and ast.get_docstring(node):
                lines.add(ast.get_docstring(node).splitlines()[0])
    return sorted(lines)
