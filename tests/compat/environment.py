"""Where other people's frameworks run: their own environment, and no network."""

import sysconfig
from pathlib import Path

ROOT = Path(__file__).parents[2]
FRAMEWORKS = ROOT / ".venv-frameworks"

#: No downloads, telemetry or update checks.
OFFLINE = {
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_DISABLE_UPDATE_CHECK": "1",
    "HF_DATASETS_OFFLINE": "1",
    "HF_UPDATE_DOWNLOAD_COUNTS": "0",
    "DO_NOT_TRACK": "1",
    "USE_HF": "1",  # Or ms-swift would ask ModelScope, which has no such switch.
    "WANDB_MODE": "disabled",
}


def frameworks_path():
    """The folder with the packages of requirements/frameworks.txt."""
    assert (FRAMEWORKS / ".installed").exists(), "`make test-frameworks` installs the frameworks."
    return sysconfig.get_path("purelib", "venv", {"base": FRAMEWORKS})
