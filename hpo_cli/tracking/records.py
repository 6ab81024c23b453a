"""What a workspace records about paths and about the attempts that use them."""

from enum import StrEnum
from typing import Any, NamedTuple, NotRequired, TypedDict

type Signature = list[int]
"""A file's size and modification time in nanoseconds. A list, so that it compares equal after a JSON round trip."""


class InputRead(NamedTuple):
    """What a worker knows about the version of an input that its trial read."""

    signature: tuple[int, int] | None = None
    """The size and modification time of a single file when it was read."""
    replaced_fingerprint: str | None = None
    """That version's fingerprint, if the input has changed since."""
    was_written_during_trial: bool = False
    """Unless earlier trials read it too, it is then the output of a process that is not tracked."""


type InputReport = dict[str, InputRead]
"""By the absolute path of each input."""


class TrialFailure(NamedTuple):
    error: str
    """With its traceback or the end of the output."""
    is_before_first_report: bool


class ClaimKind(StrEnum):
    FILE = "file"
    SYMLINK = "symlink"
    """Any trial may repoint it. What a trial reaches through it is checked under the target's own path."""
    DIRECTORY = "directory"
    UNMODIFIED = "unmodified"
    """A user's file that trials have open for writing in place, and share for as long as none changes it."""


class Claim(TypedDict):
    """States that a path's current content is the work of trials. A path without a claim is the user's."""

    kind: str
    writers: list[str]
    """The ids of the attempts whose bytes it holds, latest last. Only a log has several."""
    time: float
    """When the latest writer first wrote it."""
    backup: NotRequired[str]
    """Where the user's original is preserved, relative to the workspace. It is restored when the attempt ends."""
    original_inode: NotRequired[int]
    original_signature: NotRequired[Signature]
    original_size: NotRequired[int]
    """The length of the user's part, in a log that trials append to in place."""
    original_mode: NotRequired[int]
    """The permissions of a user's directory that the trial removed."""
    is_joined: NotRequired[bool]
    """Another trial than its creator has asked to create the directory, and so may rely on it."""
    is_log: NotRequired[bool]
    is_rewritten: NotRequired[bool]
    """Its writer has opened it for writing more than once, so it is not a write-once file."""
    is_appended: NotRequired[bool]
    """Its writer has appended to it after creating it, as to a log with a header."""
    is_deleted: NotRequired[bool]
    signature: NotRequired[Signature]
    """As its last writer left it. If it differs later, the user has changed the file, and the claim is void."""
    displaced: NotRequired[list[str]]
    """Live attempts whose own versions were moved aside for this one, and return when this one is evicted."""
    common_params: NotRequired[dict[str, Any]]
    """Set once several trials have written these exact bytes: the parameters on which all of them agreed."""


class AttemptState(TypedDict, total=False):
    """The fields of an attempt's record that change."""

    host: str
    reads_shared_files: bool
    blockers: list[str]
    """The ids of the attempts that it waits for."""
    queued_at: float
    queued_scopes: list[str]
    held_scopes: list[str]


class AttemptRecord(AttemptState):
    directory: str
    """The trial's directory, relative to the workspace."""
    params: dict[str, Any]
    """With the seed."""
    tracker_id: str
    traps_reads: bool


class Version(TypedDict):
    """The most recent version of a path that was moved into its trial's directory."""

    copy: str
    """Relative to the workspace."""
    params: dict[str, Any]
    is_write_once: bool


class ReusableCopy(TypedDict):
    """The backup of a user's file that trials open for writing but have never changed."""

    backup: str
    signature: Signature


class Scope(TypedDict):
    """Paths that each trial gets exclusively and clean, because one trial read what another had written there.

    Its key is a regular expression. It ends if a clean trial writes `trigger` again byte for byte: that is a cache.
    """

    trigger: str
    requester_params: dict[str, Any]
    """Those of the trial that read `trigger`."""
    is_permanent: bool


class Finding(StrEnum):
    """What the user is told about a path."""

    RESTORED = "restored"
    NOT_RESTORED = "not_restored"
    REMOVED = "removed"
    RELOCATED = "relocated"
    SHARED_CONTENT = "shared_content"
    SERIALIZED = "serialized"
    FALLBACK = "fallback"
    UNSEEN_PROCESS = "unseen_process"
