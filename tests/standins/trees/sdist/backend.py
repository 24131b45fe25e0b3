"""A build backend that hands over a ready wheel, which saves a second of setuptools per package."""

import shutil
from importlib.metadata import version
from pathlib import Path


def build_wheel(wheel_directory, config_settings=None, metadata_directory=None):
    if int(version("setuptools").split(".")[0]) < 70:
        raise RuntimeError("this package needs setuptools>=70.2.0 to build")
    (wheel,) = Path("ready").iterdir()
    shutil.copy(wheel, wheel_directory)
    return wheel.name
