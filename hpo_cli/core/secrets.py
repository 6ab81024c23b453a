"""Mask secrets in output.

The process has one registry of secret values, so that `mask_secrets` needs no context. It holds the credentials in the
environment, and the secrets of every manifest that has been loaded from a file, a dict or a run directory.
"""

import itertools
import json
import operator
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from hpo_cli.core import secret_detection

MASK = "***"
_MIN_SECRET_LENGTH = 4
"""A shorter value is masked only where it is assigned to a credential's name."""
_MIN_FRAGMENT_LENGTH = 8
_TRUNCATION_PATTERN = re.compile(r"\.\.\.|['\"`]?(?:\n|\Z)")
_IDENTIFIER_PATTERN = re.compile(r"[A-Za-z_][\w/@.-]*")


class SecretRegistry:
    """The values to mask wherever they occur, and the names that must never be masked."""

    def __init__(self) -> None:
        self._secrets: set[str] = set()
        self._public_names: set[str] = set()
        self._prefilter: re.Pattern[str] | None = None

    def add_secrets(self, secrets: Iterable[str]) -> None:
        spellings = {spelling for secret in secrets for spelling in list_spellings(secret)}
        if not spellings <= self._secrets:
            self._secrets |= spellings
            self._prefilter = None

    def add_public_names(self, names: Iterable[str]) -> None:
        self._public_names.update(names)

    def mask_text(self, text: str) -> str:
        """Replace each registered or detected secret in `text` by `MASK`. Overlapping secrets become one mask."""
        if self._prefilter is None:
            self.add_secrets(secret_detection.find_inherited_secrets(os.environ))
            prefixes = (re.escape(secret[:_MIN_FRAGMENT_LENGTH]) for secret in self._secrets)
            self._prefilter = re.compile("|".join(prefixes) or "(?!)")
        spans = list(secret_detection.iter_secret_spans(text))
        if self._prefilter.search(text):
            spans += (span for secret in self._secrets for span in _iter_occurrences(secret, text))
        pieces = []
        offset = 0
        for start, end in sorted(spans):
            if text[start:end] in self._public_names:
                continue
            if start >= offset:
                pieces += [text[offset:start], MASK]
            offset = max(offset, end)
        return "".join(pieces) + text[offset:]

    def is_public_name(self, text: str) -> bool:
        return text in self._public_names


def list_spellings(secret: str) -> set[str]:
    """Return the forms in which output may contain `secret`: verbatim, escaped, URL-encoded, and line by line."""
    spellings = {secret.strip()}
    if not (secret.isascii() and secret.isalnum()):
        from urllib.parse import quote, quote_plus, unquote

        encoded_secret = secret.encode(errors="replace")
        spellings |= {
            quote(encoded_secret),
            quote(encoded_secret, safe=""),
            quote_plus(encoded_secret),
            unquote(secret),
        }
        spellings |= {json.dumps(secret)[1:-1], repr(secret)[1:-1], secret.replace("'", "'\"'\"'")}
        spellings |= {line.strip() for line in secret.splitlines() if len(line.strip()) >= _MIN_FRAGMENT_LENGTH}
    return {spelling for spelling in spellings if len(spelling) >= _MIN_SECRET_LENGTH}


def _iter_occurrences(secret: str, text: str) -> Iterator[tuple[int, int]]:
    """Yield each span of `text` that is `secret`, or a prefix of a generated `secret` at which a line was truncated.

    A `secret` that is short or is an ordinary word does not match inside a longer word or number.
    """
    prefix = secret[:_MIN_FRAGMENT_LENGTH]
    if prefix not in text:
        return
    if len(secret) < _MIN_FRAGMENT_LENGTH or (secret.isalpha() and secret.islower()):
        yield from (match.span() for match in re.finditer(rf"(?<!\w)(?<!\d\.){re.escape(secret)}(?!\w|\.\d)", text))
        return
    for match in re.finditer(re.escape(prefix), text):
        start = match.start()
        matches = map(operator.eq, secret, text[start : start + len(secret)], strict=False)
        fragment = secret[: sum(itertools.takewhile(bool, matches))]
        end = start + len(fragment)
        if fragment == secret or (
            _TRUNCATION_PATTERN.match(text, end) and not secret_detection.is_identifier_like(fragment)
        ):
            yield start, end


_registry = SecretRegistry()


def mask_secrets(text: str, known_secrets: Iterable[str] = ()) -> str:
    """Register `known_secrets`, and return `text` with every registered or detected secret replaced by `MASK`."""
    if known_secrets:
        _registry.add_secrets(known_secrets)
    return _registry.mask_text(text)


def mask_value(name: str, value: Any) -> Any:
    """Return a copy of the JSON-like `value` of the key `name`, with its strings masked. Keys are not masked."""
    if isinstance(value, dict):
        return mask_params(value)
    if isinstance(value, list):
        return [mask_value(name, item) for item in value]
    if not isinstance(value, str) or _registry.is_public_name(value):
        return value
    return MASK if secret_detection.is_credential(name, value) else mask_secrets(value)


def mask_params(params: Mapping[str, Any]) -> dict[str, Any]:
    """Return a copy of `params` in which each value is masked."""
    return {name: mask_value(name, value) for name, value in params.items()}


def register_secrets(secrets: Iterable[str] = ()) -> None:
    """Mask `secrets`, and the credentials that are now in the environment, in all later output of this process."""
    _registry.add_secrets([*secrets, *secret_detection.find_inherited_secrets(os.environ)])


def register_manifest(manifest: Any) -> None:
    """Register the secrets and the public names of `manifest`, which is plain data and need not be valid."""
    _registry.add_public_names(_find_public_names(manifest))
    register_secrets(find_manifest_secrets(manifest))


def find_manifest_secrets(manifest: Any) -> list[str]:
    """Return the credentials anywhere in `manifest`, and the values of `trial.env` that are not plainly harmless."""
    secrets = []
    for path, text in _iter_strings(manifest):
        name = path[1] if path[:1] == ("search_space",) and len(path) > 1 else "".join(path[-1:])
        if path[:2] == ("trial", "env"):
            secrets += secret_detection.find_variable_secrets(name, text)
        elif secret_detection.is_credential(name, text):
            secrets.append(text)
        secrets += secret_detection.find_secrets(text)
    public_names = _find_public_names(manifest)
    return [secret for secret in dict.fromkeys(secrets) if secret not in public_names]


def _find_public_names(manifest: Any) -> set[str]:
    """Return the names in `manifest` of the run, its metrics, its parameters and their categories."""
    names: set[str] = set()
    for path, text in _iter_strings(manifest):
        match path:
            case ("search_space", parameter_name, *_):
                names.add(parameter_name)
                is_word = secret_detection.is_identifier_like(text)
                if is_word and not secret_detection.is_credential(parameter_name, text):
                    names.add(text)
            case ("name" | "objective" | "constraints", *_) | ("training", "cost_metric"):
                names.update([text, *_IDENTIFIER_PATTERN.findall(text)])
    return names


def _iter_strings(data: Any, path: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], str]]:
    """Yield the key path and the text of each scalar in `data`, and of each list's options with their values."""
    if isinstance(data, Mapping):
        for key, value in data.items():
            yield from _iter_strings(value, (*path, str(key)))
    elif isinstance(data, list | tuple):
        for previous_item, item in zip([None, *data], data, strict=False):
            is_option_value = (
                isinstance(previous_item, str) and previous_item.startswith("-") and "=" not in previous_item
            )
            yield from _iter_strings(item, (*path, str(previous_item)) if is_option_value else path)
    elif isinstance(data, str | int | float):
        yield path, str(data)
