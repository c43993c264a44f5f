"""Where other people's frameworks run: their own environment, and no network."""

import os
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

#: Or ms-swift's prepared datasets would pile up in the home folder.
CACHES = dict.fromkeys(["HF_HOME", "MODELSCOPE_CACHE"], str(FRAMEWORKS / "cache"))


def switch_to_frameworks(first_paths):
    """Have this process, which has imported only torch, find what that environment's would."""
    assert (FRAMEWORKS / ".installed").exists(), "`make test-frameworks` installs the frameworks."
    sys.path.remove(sysconfig.get_path("purelib"))
    site.addsitedir(sysconfig.get_path("purelib", "venv", {"base": FRAMEWORKS}))
    sys.path[:0] = map(str, first_paths)
    os.environ.update(CACHES)
    for name in [name for name in sys.modules if name.partition(".")[0] == "dill"]:
        del sys.modules[name]  # torch has imported the other environment's release.
