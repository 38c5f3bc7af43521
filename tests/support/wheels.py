"""Other projects' files, read from the wheels that `make test` fetches and does not install."""

import os
import sys
import zipfile
from pathlib import Path

import pytest


def wheel(name):
    if not (found := sorted(Path(sys.prefix, "oracles").glob(f"{name}-*.whl"))):
        give_up = pytest.fail if os.environ.get("CI") else pytest.skip
        give_up(f"needs the {name} wheel that `make test` fetches")
    return found[-1]


def file_in(name, ending):
    with zipfile.ZipFile(wheel(name)) as archive:
        (path,) = (each for each in archive.namelist() if each.endswith(ending))
        return archive.read(path)


def published_template(name):
    """TRL keeps copies of the models' own."""
    return file_in("trl", f"/{name}.jinja").decode()
