"""Errors that the user can fix. The command line prints them without a traceback."""

from hpo_cli.core.secrets import mask_secrets


class HpoError(Exception):
    """The run cannot continue."""

    exit_code = 1

    def __str__(self) -> str:
        return mask_secrets(super().__str__())


class UsageError(HpoError):
    """A manifest, option or directory is invalid. Nothing was modified."""

    exit_code = 2
