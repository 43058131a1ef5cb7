"""Where a run's records go by default: with the experiment, in its storage path."""

from typing import Any

from leakguard.records.folder import Folder, LocalFolder, RemoteFolder

SUBFOLDER = "leakguard"


def stored_folder(filesystem: Any, path: str, below: str = SUBFOLDER) -> Folder:
    """The records' folder under an experiment's or a trial's path on a pyarrow filesystem."""
    path = f"{path}/{below}".rstrip("/")
    return LocalFolder(path) if filesystem.type_name == "local" else RemoteFolder(path, filesystem)
