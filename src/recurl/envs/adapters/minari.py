"""Opens a Minari data set that is on this machine."""

import os
from pathlib import Path
from typing import Any

from recurl.errors import RecurlError, optional


def open_dataset(name: str) -> Any:
    """By its id, or its folder. Nothing is downloaded, and no env is made."""
    path = os.path.expanduser(name)
    minari = optional("minari", "minari")
    home = Path(path) if os.path.isdir(path) else minari.storage.get_dataset_path() / name
    folder = home / "data" if (home / "data").is_dir() else home
    if not (folder / "metadata.json").is_file():
        raise RecurlError(
            f"There is no Minari data set {name!r}, as a folder or among the local ones. "
            "`minari list local` names those, and `minari download ID` adds one."
        )
    try:
        metadata = minari.dataset.minari_storage.MinariStorage.read_raw_metadata(folder)
        if not {"observation_space", "action_space"} <= metadata.keys():
            raise ValueError(
                "it lacks its spaces, so Minari would import and run the env that it names. If "
                "you trust it, pass data=minari.load_dataset(...) from Python"
            )
        return minari.MinariDataset(folder)
    except (OSError, ValueError, KeyError, AssertionError, ImportError) as error:
        raise RecurlError(f"Cannot open the Minari data set {name}: {error}.") from error
