"""Decide which names denote credentials, which values are plainly harmless, and where text contains a secret."""

import re
from collections.abc import Iterator, Mapping
from functools import lru_cache
from typing import Literal

type NameKind = Literal["credential", "ambiguous", "other"]
"""`ambiguous` names end in `key`, as both `wandb_key` and `monitor_key` do, so their value decides."""

_NAME_WORD_PATTERN = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
# These match a name's words in lower case, joined by underscores.
_CREDENTIAL_NAME_PATTERN = re.compile(
    r"(?:password|passwd|passphrase|secrets?|credentials?|token|(?:^|_|db|pg|ssh)(?:pass|pw)|_pwd"
    r"|(?:^|_)(?:o?auth|authorization|creds|cookie|pat)"
    r"|(?:api|access|account|auth|secret|private|license|master|signing|encryption)_?keys?)"
    r"(?:_(?:id|value|base|b|prod|dev|old|new|read|write))?\Z"
)
_PASSWORD_NAME_PATTERN = re.compile(r"(?:password|passwd|passphrase|(?:_|db|pg|ssh)(?:pass|pw)|_pwd)\Z")
_NUMERIC_PASSWORD_PATTERN = re.compile(r"\d{3,}")
_MODEL_OPTION_NAME_PATTERN = re.compile(
    r"(?:^|_)(?:(?:pad|eos|bos|unk|sep|cls|mask|special|start|end|stop|per|max|min|num|next|last|first|class|image"
    r"|instance|placeholder|initializer)_token|(?:first|second|forward|backward|low|high|band|single|two|multi)_pass)\Z"
)
_AMBIGUOUS_NAME_PATTERN = re.compile(
    r"(?:key|(?:^|_)(?:sig|signature|pwd))\Z|(?:^|_)(?:token|secret|password|api_key)_"
)
_SETTING_NAME_PATTERN = re.compile(
    r"(?:^|_)(?:mode|backend|level|debug|conf|config|flags|opts|options|format|type|name|ifname|project|entity|group"
    r"|tags|experiment|model|arch|dataset|task|split|metric|optimizer|device|devices|platforms?|precision|dtype|strategy"
    r"|env|stage|region|profile|host|addr|dir|directory|root|home|cache|file|path|version|lang|lc|tz|gl|layer)(?:_|\Z)"
    r"|(?:^|_)(?:out|output|input|data|logs?|optim|scheduler|activation|variant)\Z"
    r"|^(?:python|omp_|mkl_|kmp_|nccl_|cuda_|cublas_|torch_|tf_|xla_|jax_|mplbackend)"
)

# One word of an identifier, as in `pixel_values`, `SalePrice`, `mAP50` or `f1score`.
_IDENTIFIER_WORD_PATTERN = re.compile(
    r"\d{0,8}|\d{0,3}(?:[A-Z]?[a-z]{1,16}+(?![a-z])|[A-Z]{1,6}(?![A-Z]{2})){1,4}\d{0,3}"
    r"|[a-z]{1,12}\d{1,2}[A-Za-z][a-z]{0,7}"
)
_WORD_SEPARATOR_PATTERN = re.compile(r"[-_./:,;=@~^()\[\]<>|\s]+")
_LITERAL_PATTERN = re.compile(
    r"(?i)[-+]?(?:\d{1,5}|\d*\.\d+|\d+\.|[\d.]+e[-+]?\d+|nan|inf)|true|false|yes|no|on|off|none|null"
    r"|\**|\*\*\*\W*|(?-i:--[a-z][a-z\d_.-]*(?:[= ].*)?|\$[A-Z_]+)|\$?\{[\w.:-]*\}|<[^<>]*>|\[[A-Z]+\]"
)
_NUMBER_LIST_PATTERN = re.compile(r"(?i)(?!\d{13})(?:(?:gpu|mig)-[\da-f-]{36}|[-+\d.,:;x ]|cuda|cpu|gpu|[kmg]i?b?\b)+")
_MODE_PATTERN = re.compile(
    r"(?i)offline|online|disabled?|enabled?|dryrun|default|warning|critical|verbose|detail|ignore|always|never"
    r"|production|development|staging|training|validation|localhost|float\d+|bfloat16"
)
_PATH_ROOT_PATTERN = re.compile(
    r"(?:~|\.\.?)?/(?:[a-z][a-z\d_.-]{1,15}|Users|Volumes)/[\w./:@ -]*|(?:~|\.\.?)/[\w./ -]*"
)
_STORAGE_URL_PATTERN = re.compile(r"(?:s3|gs|az|hdfs|file|sqlite)://[\w./-]*")
_PLACEHOLDER_PATTERN = re.compile(r"\$?\{[\w.:-]+\}")
_MAX_HARMLESS_WORD_LENGTH = 5
_MAX_IDENTIFIER_LENGTH = 200
_MIN_URL_TOKEN_LENGTH = 10

_PREFILTER_PATTERN = re.compile(
    r"(?i)key|token|secret|pass|pw|pat\b|cred|auth|cookie|sig|bearer|curl|://"
    r"|hf_|sk-|gh[pousr]_|_pat_|glpat|xox|A[KS]IA|AIza|eyJ"
)
# The lookahead lets assignments nest, as in `--url=https://host/?token=...`.
_ASSIGNMENT_PATTERN = re.compile(
    r"(?<![\w.-])(?P<name>[\w.-]{1,100}+)(?P<separator>\\?['\"]?\s?[=:]\s?|(?:['\"],)? )"
    r"(?=\\?['\"]?(?:(?i:bearer|basic|token) )?"
    r"(?P<value>(?<=')[^'\n]{1,4096}+|(?<=\")[^\"\n]{1,4096}+|[^\s'\",&;]{1,4096}+))"
)
_PROSE_PATTERN = re.compile(r"[a-z]+[,;]? [^\s=:]+(?:\s|\Z)")
_URL_USERINFO_PATTERN = re.compile(
    r"://(?P<user>[^\s/:@'\"]{0,256}+)(?::(?!\d+[/?])(?P<password>[^\s/'\"]{1,512}|[^\s@'\"]{1,512}))?@"
)
_CURL_USER_PATTERN = re.compile(
    r"\bcurl\b[^\n|;]{0,4096}?[\s'\"](?:-u|--user)['\",= ]*[^\s:'\"]{1,256}+:(?P<password>[^\s'\"]{1,512}+)"
)
_TOKEN_PATTERN = re.compile(
    r"(?<=[Bb]earer )[\w.~+/=-]{8,}+"
    r"|\b(?:(?:hf_|sk-|gh[pousr]_|github_pat_|glpat-|xox[abprs]-|A[KS]IA|AIza)[\w-]{16,}+|eyJ[\w-]{8,}+\.[\w-]++\.[\w-]++)"
)


def _normalize_name(name: str) -> str:
    return "_".join(_NAME_WORD_PATTERN.findall(name)).lower()


@lru_cache(maxsize=1024)
def classify_name(name: str) -> NameKind:
    """Return whether the variable, option or key `name` denotes a credential."""
    normalized_name = _normalize_name(name)
    if _CREDENTIAL_NAME_PATTERN.search(normalized_name):
        return "ambiguous" if _MODEL_OPTION_NAME_PATTERN.search(normalized_name) else "credential"
    return "ambiguous" if _AMBIGUOUS_NAME_PATTERN.search(normalized_name) else "other"


def is_identifier_like(value: str) -> bool:
    """Return whether `value` consists of words and small numbers, unlike a generated token."""
    if len(value) > _MAX_IDENTIFIER_LENGTH:
        return False
    return all(map(_IDENTIFIER_WORD_PATTERN.fullmatch, _WORD_SEPARATOR_PATTERN.split(value)))


def is_credential(name: str, value: str) -> bool:
    """Return whether `value` is a credential, given that it is assigned to `name`."""
    kind = classify_name(name)
    if kind == "credential" and _NUMERIC_PASSWORD_PATTERN.fullmatch(value):
        return bool(_PASSWORD_NAME_PATTERN.search(_normalize_name(name))) or not _LITERAL_PATTERN.fullmatch(value)
    if kind == "other" or _LITERAL_PATTERN.fullmatch(value):
        return False
    if kind == "ambiguous":
        return not (is_identifier_like(value) or _PATH_ROOT_PATTERN.fullmatch(value))
    return not (_PATH_ROOT_PATTERN.fullmatch(value) and is_identifier_like(value))


def iter_secret_spans(text: str) -> Iterator[tuple[int, int]]:
    """Yield the span of each credential in `text` that an assignment, a URL, curl or a vendor's prefix identifies."""
    if not _PREFILTER_PATTERN.search(text):
        return
    for match in _ASSIGNMENT_PATTERN.finditer(text):
        if _is_credential_assignment(match):
            yield match.span("value")
    for match in _URL_USERINFO_PATTERN.finditer(text):
        is_lone_token = not match["password"] and len(match["user"]) >= _MIN_URL_TOKEN_LENGTH
        if is_lone_token or not is_identifier_like(match["user"]):
            yield match.span("user")
        if match["password"] and not _PLACEHOLDER_PATTERN.fullmatch(match["password"]):
            yield match.span("password")
    for match in _CURL_USER_PATTERN.finditer(text):
        if not _LITERAL_PATTERN.fullmatch(match["password"]) or match["password"].isdigit():
            yield match.span("password")
    for match in _TOKEN_PATTERN.finditer(text):
        if not (
            match[0].islower() and is_identifier_like(match[0]) and "_" in match[0][3:]
        ):  # As in `hf_hub_download`.
            yield match.span()


def _is_credential_assignment(match: re.Match[str]) -> bool:
    name, separator, value = match.group("name", "separator", "value")
    if not separator.strip("'\", ") and not name.startswith("-"):  # Only an option takes a value after a space.
        return False
    if not _PREFILTER_PATTERN.search(name):
        return False
    if separator == ": " and _PROSE_PATTERN.match(match.string, match.end()):  # As in "token: expected a string".
        return False
    return is_credential(name, value)


def find_secrets(text: str) -> list[str]:
    """Return the credentials in `text` that `iter_secret_spans` detects."""
    return [text[start:end] for start, end in iter_secret_spans(text)]


def remove_secrets(text: str) -> str:
    """Return `text` without the credentials that `iter_secret_spans` detects."""
    secret_indices = {index for start, end in iter_secret_spans(text) for index in range(start, end)}
    return "".join(character for index, character in enumerate(text) if index not in secret_indices)


def find_inherited_secrets(environment: Mapping[str, str]) -> list[str]:
    """Return the credentials in `environment`, whose other values are presumed to be harmless."""
    secrets = []
    for name, value in environment.items():
        is_key = _normalize_name(name).endswith("_key") and not _is_harmless_value(value)
        if (name != "PWD" and (is_key or is_credential(name, value))) or ("://" in value and "hook" in name.lower()):
            secrets.append(value)
        secrets += find_secrets(value)
    return secrets


def find_variable_secrets(name: str, value: str) -> list[str]:
    """Return the secrets in the `trial.env` entry `name`, whose `value` is secret unless it is plainly harmless."""
    secrets = find_secrets(value)
    if is_credential(name, value) and not _PLACEHOLDER_PATTERN.search(value):
        return [value, *secrets]
    remainder = remove_secrets(value)
    literals = _PLACEHOLDER_PATTERN.split(remainder)
    if len(literals) > 1:
        return secrets + [
            literal for literal in literals if not (_is_harmless_value(literal) or is_identifier_like(literal))
        ]
    is_setting = bool(_SETTING_NAME_PATTERN.search(_normalize_name(name))) and is_identifier_like(remainder)
    return secrets if is_setting or _is_harmless_value(remainder) else [value, *secrets]


def _is_harmless_value(value: str) -> bool:
    """Return whether `value` is a literal, a number or device list, a common mode, or an ordinary path or URL."""
    if len(value) <= _MAX_HARMLESS_WORD_LENGTH:
        return True
    patterns = (_LITERAL_PATTERN, _NUMBER_LIST_PATTERN, _MODE_PATTERN, _PATH_ROOT_PATTERN, _STORAGE_URL_PATTERN)
    if any(pattern.fullmatch(value) for pattern in patterns):
        return True
    return bool(re.search(r"/|\.[a-z]{1,7}(?::\d+)?\Z", value)) and is_identifier_like(re.sub("[?&]", "/", value))
