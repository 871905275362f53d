"""What `retlab doctor` asks of storage, credentials and each node."""

from __future__ import annotations

import os
import sys
import uuid
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from retlab import tracking
from retlab.cluster.connection import Cluster
from retlab.cluster.reservations import ask_other_nodes
from retlab.errors import RetlabError, UserError, first_line
from retlab.io.records import package_versions
from retlab.io.storage import PARTIAL_SUFFIX, Location
from retlab.tracking.backup import backup_folder


class Doubtful(RetlabError):
    """A run would work, but perhaps not as its user expects."""


@dataclass(frozen=True)
class Check:
    """One finding. Unless it is `ok`, its message has the remedy."""

    name: str
    state: Literal["ok", "warning", "FAILED"]
    message: str

    @classmethod
    def of(cls, name: str, check: Callable[[], str]) -> Check:
        try:
            return cls(name, "ok", check())
        except RetlabError as error:
            return cls(name, "warning" if isinstance(error, Doubtful) else "FAILED", str(error))

    def __str__(self) -> str:
        return f"{self.state:<8} {self.name:<12} " + self.message.replace("\n", "\n" + " " * 22)


def check_system() -> str:
    if sys.platform == "win32":
        raise UserError("retlab doesn't run on Windows itself. Install it in WSL 2.")
    versions = package_versions()
    return ", ".join(f"{name} {versions[name]}" for name in ("python", "ray", "torch"))


def check_writable(folders: list[Location]) -> str:
    for folder in folders:
        while folder.is_local and not folder.is_dir():  # a check leaves no folder behind
            folder = folder.parent
        marker = folder / f".{uuid.uuid4().hex}{PARTIAL_SUFFIX}"
        try:
            marker.write_bytes(b"retlab")
            marker.read_bytes()
            marker.remove()
        except RetlabError as error:
            cause = first_line(error).replace(str(marker), str(folder))
            raise UserError(f"{cause}\nGive --out and RETLAB_HOME a folder or bucket that you may write to.") from error
    return f"Can write to {' and '.join(map(str, folders))}."


def check_tracking(cluster: Cluster, experiment: str) -> str:
    tracking.Tracker(experiment)
    if kept := backup_folder():
        return f"{tracking.shown_uri()}, copied to {kept}."
    if tracking.is_on_this_machine() and not cluster.is_local():
        raise Doubtful(
            f"{tracking.shown_uri()} is lost with this node. Set MLFLOW_TRACKING_URI to a server, or leave it unset "
            "and set RETLAB_HOME to an s3:// path."
        )
    return tracking.shown_uri()


def check_credentials(cluster: Cluster) -> str:
    """Only the driver needs these two. S3's are tried by the checks of storage."""
    from huggingface_hub import get_token

    config = Location.of(os.environ.get("XDG_CONFIG_HOME") or "~/.config")
    has_key = os.environ.get("RETLAB_PSEUDONYM_KEY") or (config / "retlab/pseudonym.key").is_file()
    token = "A Hugging Face token is set." if get_token() else "No Hugging Face token: only gated weights need one."
    if not has_key and not cluster.is_local():
        raise Doubtful(
            f"{token} There is no pseudonym key, so DICOM patients would get other pseudonyms on each cluster. "
            "Run `make secrets` before `ray up`, or set RETLAB_PSEUDONYM_KEY."
        )
    return token


def check_versions(cluster: Cluster) -> str:
    ours = package_versions()
    answers = [] if cluster.is_local() else list(ask_other_nodes(package_versions))
    for address, theirs in answers:
        if differ := [name for name in ours if name != "retlab" and theirs.get(name) != ours[name]]:
            found = ", ".join(f"{name} {theirs.get(name, 'missing')} against {ours[name]} here" for name in differ)
            raise UserError(f"The node at {address} has {found}. Install requirements.lock on every node.")
    return f"{len(answers)} other nodes have this one's versions." if answers else "There is one node."
