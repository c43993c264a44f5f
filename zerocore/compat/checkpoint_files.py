"""DeepSpeed's checkpoint files, for converters such as Lightning's that `torch.load` them.

They take the weights from `get_fp32_state_dict_from_zero_checkpoint`, and open these files only
for the stage and the client state. A zerocore checkpoint has no such files and may be read-only,
so they are made on request, in a folder that lasts as long as the process.
"""

import atexit
import shutil
import tempfile
from pathlib import Path

import torch

from zerocore.checkpoint.folder import Folder
from zerocore.checkpoint.manifest import MANIFEST, Record
from zerocore.checkpoint.reader import Reader
from zerocore.checkpoint.tensors import as_bytes


def get_optim_files(checkpoint_dir: Folder) -> list[str]:
    """One file with a stage for `get_model_state_file`, and no optimizer state.

    The stage is always 3, since a checkpoint's layout is the same at every stage.
    """
    _open(checkpoint_dir)
    torch.save({"optimizer_state_dict": {"zero_stage": 3}}, path := _temporary("optim_states.pt"))
    return [str(path)]


def get_model_state_file(checkpoint_dir: Folder, zero_stage: int) -> str:
    """A file with the first rank's client state at its top level, and no weights."""
    reader = _open(checkpoint_dir)
    record = next(filter(_is_client_state, reader.manifest.records), None)
    path = _temporary("model_states.pt")
    if record is None:
        torch.save({}, path)
    elif record.arrays["value"].dtype == "torch":  # As it is: trusting it is up to the caller.
        path.write_bytes(as_bytes(reader.read(record)))
    else:
        torch.save(reader.read_object(record), path)
    return str(path)


def _is_client_state(record: Record) -> bool:
    is_first_ranks = record.part == 0 and 0 in (record.owners or [0])
    return (record.kind, record.name) == ("object", "client_state") and is_first_ranks


def _open(checkpoint_dir: Folder) -> Reader:
    if not (Path(checkpoint_dir) / MANIFEST).exists():
        raise FileNotFoundError(
            f"{checkpoint_dir} has no {MANIFEST}. Name the folder of one tag, such as "
            "global_step100. If DeepSpeed wrote it, pass it through `zerocore convert` first."
        )
    return Reader(Path(checkpoint_dir))


def _temporary(name: str) -> Path:
    folder = Path(tempfile.mkdtemp(prefix="zerocore-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return folder / name
