"""Copies the environment quickly. `dict(os.environ)` decodes every variable, which can cost more than a fork."""

import functools
import os

_decode = functools.lru_cache(maxsize=4096)(os.fsdecode)


def copy_environment() -> dict[str, str]:
    encoded_variables = vars(os.environ)["_data"]
    return dict(zip(map(_decode, encoded_variables), map(_decode, encoded_variables.values()), strict=True))
