"""A model's files, in a folder or on the hub. The hub's own cache and locks download each once a node."""

import json
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from seriatim.workers.errors import StartupError

_INDEX = "model.safetensors.index.json"
_SINGLE_FILE = "model.safetensors"


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise StartupError(f"cannot read {path}: {error}") from None
    if not isinstance(content, dict):
        raise StartupError(f"{path} must hold a JSON object")
    return content


def check_safetensors(path: Path) -> None:
    """It reads only the header, and compares that with the file's size."""
    try:
        with safe_open(path, framework="numpy"):
            pass
    except (SafetensorError, OSError) as error:
        hint = ". If its download was cut short, delete it and fetch it again"
        raise StartupError(f"cannot read {path} as safetensors: {error}{hint}") from None


@dataclass(frozen=True)
class ModelSource:
    """A folder, or a hub repository at a revision."""

    name: str
    revision: str | None = None
    download_dir: str | None = None

    @property
    def is_folder(self) -> bool:
        return Path(self.name).is_dir()

    def pinned(self, file: str = "config.json") -> "ModelSource":
        """The same source at one commit, so that every file and every node sees the same version."""
        path = self.require(file)
        return self if self.is_folder else replace(self, revision=path.parent.name)

    def find(self, file: str) -> Path | None:
        """The file's local path, after downloading it if need be, or None if the model has no such file."""
        if self.is_folder:
            return path if (path := Path(self.name) / file).is_file() else None

        # Imported late, since it reads its settings from the environment on import.
        from huggingface_hub import errors, hf_hub_download, is_offline_mode

        try:
            return Path(hf_hub_download(self.name, file, revision=self.revision, cache_dir=self.download_dir))
        except errors.HFValidationError:
            raise StartupError(f"{self.name!r} is neither a folder nor the name of a hub model") from None
        except errors.LocalEntryNotFoundError as error:
            # Some mirrors answer a bare 404, which the client takes for a failure to connect.
            status = getattr(getattr(error.__cause__, "response", None), "status_code", None)
            if status == 404 or is_offline_mode() or self._is_cached_whole(file):
                return None
            raise self._failure(file, error.__cause__ or error) from None
        except errors.EntryNotFoundError:
            return None
        except Exception as error:  # The hub's client also lets its HTTP library's errors through.
            raise self._failure(file, error) from None

    def require(self, file: str) -> Path:
        if (path := self.find(file)) is None:
            raise self._missing(file)
        return path

    def weight_files(self) -> list[Path]:
        """The shards that the index names, and no other copy of the weights that the repository may hold."""
        if (index := self.find(_INDEX)) is None:
            if (single := self.find(_SINGLE_FILE)) is None:
                raise self._missing(f"{_SINGLE_FILE} or {_INDEX}")
            return [single]
        shards = read_json(index).get("weight_map")
        if not isinstance(shards, dict) or not shards:
            raise StartupError(f"{index} has no weight_map")
        return [self.require(file) for file in sorted(set(map(str, shards.values())))]

    def _is_cached_whole(self, file: str) -> bool:
        """Weights are fetched last, so once they are here an optional file that is not does not exist."""
        from huggingface_hub import try_to_load_from_cache

        return not file.endswith(".safetensors") and any(
            isinstance(try_to_load_from_cache(self.name, name, self.download_dir, self.revision), str)
            for name in (_INDEX, _SINGLE_FILE)
        )

    def _failure(self, file: str, error: BaseException) -> StartupError:
        reason = " ".join(str(error).split())
        return StartupError(
            f"{self.name!r} is not a folder, and fetching its {file} from the hub failed: {reason}"
        )

    def _missing(self, file: str) -> StartupError:
        if not self.is_folder:
            from huggingface_hub import is_offline_mode

            if is_offline_mode():
                return StartupError(
                    f"{self.name!r} is not a folder, its {file} at revision {self.revision or 'main'} "
                    "is not cached, and HF_HUB_OFFLINE is set"
                )
        return StartupError(f"the model {self.name!r} has no {file}")
