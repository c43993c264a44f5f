"""Packaging. Kernels ship as source and compile on first use, so the wheel is pure Python."""

import re
from pathlib import Path

from setuptools import find_packages, setup

ROOT = Path(__file__).parent
VERSION = re.findall(r'__version__ = "(.+)"', (ROOT / "zerocore/__init__.py").read_text())[0]

setup(
    name="zerocore",
    version=VERSION,
    description="ZeRO training for PyTorch, behind DeepSpeed's launcher, config and engine API",
    long_description=(ROOT / "README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    python_requires=">=3.10",
    # Symlinks in zerocore/ bring in accelerator/ and op_builder/ as subpackages.
    packages=find_packages(include=["zerocore", "zerocore.*"]),
    package_data={
        "": ["py.typed", "csrc/*"],
        "zerocore.compat": ["shim/deepspeed/*.py", "shim/*.dist-info/*", "shim/bin/*"],
    },
    extras_require={"tensorboard": ["tensorboard"], "wandb": ["wandb"]},
    install_requires=(ROOT / "requirements/runtime.txt").read_text().splitlines(),
    entry_points={"console_scripts": ["zerocore = zerocore.cli.main:main"]},
)
