"""The version of DeepSpeed that the alias reports. zerocore has no commit of DeepSpeed's."""

import importlib.metadata
import re

version = importlib.metadata.version("deepspeed")
major, minor, patch = map(int, [*re.findall(r"\d+", version.partition("+")[0]), 0, 0][:3])
git_hash = git_branch = "unknown"
