"""Where other people's frameworks run: their own environment, and no network."""

import site
import sys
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

VARIABLES = OFFLINE | {"OMP_NUM_THREADS": "1", "DISABLE_VERSION_CHECK": "1"}  # See frameworks.txt.


def switch_to_frameworks():
    """Have this process, which has imported only torch, find what that environment's would."""
    assert (FRAMEWORKS / ".installed").exists(), "`make test-frameworks` installs the frameworks."
    sys.path.remove(sysconfig.get_path("purelib"))
    site.addsitedir(sysconfig.get_path("purelib", "venv", {"base": FRAMEWORKS}))
    for name in [name for name in sys.modules if name.partition(".")[0] == "dill"]:
        del sys.modules[name]  # torch has imported the other environment's release.
