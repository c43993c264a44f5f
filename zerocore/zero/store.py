"""Where a bucket's state lives: named flat buffers, each declared with a dtype and a tier.

The engine allocates from these declarations, and the planner, the memory report and the check of
host memory count them.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from enum import Enum
from typing import Literal, NamedTuple

import torch

from zerocore.accelerator import get_accelerator
from zerocore.op_builder import Quantized, SplitMaster
from zerocore.op_builder.tables import AdamVariant
from zerocore.zero.disk.view import DiskView
from zerocore.zero.layout import overlap
from zerocore.zero.quantized_view import QuantizedView

#: The parameter shard. All other buffers are for the optimizer shard.
PARAM = "param"
#: The weights of the optimizer shard on the optimizer's tier, if PARAM is on another.
PARAM_COPY = "param_copy"
#: The same weights in fp32, if they are in 16 bits or must not be written in place.
MASTER = "master"
#: In place of MASTER, what PARAM lacks of it; see Note [Split master].
REMAINDER, TIES = "remainder", "ties"
GRAD = "grad"

# What stands in for a buffer that is not declared.
_STAND_INS = {MASTER: PARAM_COPY, PARAM_COPY: PARAM}

Category = Literal["weights", "gradients", "optimizer", "buffers"]


class Tier(Enum):
    """A kind of memory."""

    DEVICE = "device"
    HOST = "host"
    DISK = "disk"  # Its tensors are `DiskView`s.


#: By an offload section's `device`.
TIERS = {"none": Tier.DEVICE, "cpu": Tier.HOST, "nvme": Tier.DISK}


class OffloadStateTypeEnum(str, Enum):
    """The kinds of state that `offload_states` moves, under DeepSpeed's names."""

    optim_states = "optim_states"
    hp_params = "hp_params"  # Master copies. In fp32 there are none besides the weights.
    lp_params = "lp_params"  # Weights.
    lp_grads = "lp_grads"
    contiguous_grad_buffer = "contiguous_grad_buffer"  # Here the same as lp_grads.


class Buffer(NamedTuple):
    """The declaration of one buffer."""

    numel: int
    dtype: torch.dtype
    category: Category  # Under which it is counted.
    tier: Tier = Tier.DEVICE
    is_pinned: bool = False
    is_transient: bool = False  # Whether it is freed after each update.
    block: int = 1  # How many elements of the shard each of its own is for.
    folder: str = ""  # On the disk tier.

    @property
    def nbytes(self) -> int:
        return self.numel * self.dtype.itemsize


def state_name(key: str) -> str:
    """The name of the buffer for a key of the optimizer's state, such as "exp_avg"."""
    return f"state.{key}"


def slot_name(number: int) -> str:
    """The same for an optimizer that makes its own tensors, whose keys are not known."""
    return state_name(f"#{number}")


def scales_name(name: str) -> str:
    """The name of the buffer that scales an 8-bit one; see Note [8-bit moments]."""
    return f"{name}.scales"


class Store:
    """One bucket's buffers on this rank. Each is allocated on first use.

    MASTER then starts from the weights, REMAINDER and TIES from 0, and the others uninitialized.
    """

    def __init__(
        self,
        declared: Mapping[str, Buffer],
        optimizer_shard: slice,
        fragments: Sequence[slice],
        empty_param: Callable[[int, torch.dtype], torch.Tensor],
    ) -> None:
        """`optimizer_shard` is a slice of PARAM, and `fragments` are slices of that."""
        self.declared = declared
        self._optimizer_shard, self._slices = optimizer_shard, fragments
        self._empty_param = empty_param  # The transport may need it in memory of its own.
        self._offloaded: dict[str, Buffer] = {}
        self._tensors: dict[str, torch.Tensor] = {}
        self._views: dict[str, list[torch.Tensor]] = {}
        # The weights that an edited fragment's remainder belongs to, by the ends of its slice.
        self._unedited: dict[tuple[int, int], torch.Tensor] = {}

    def __getitem__(self, name: str) -> torch.Tensor:
        if name not in self._tensors:
            self._tensors[name] = self._allocate(name)
            if name == MASTER:
                self._tensors[name].copy_(self.shard(PARAM_COPY))
            elif name in (REMAINDER, TIES):
                self._tensors[name].zero_()
        return self._tensors[name]

    @property
    def is_split(self) -> bool:
        """Whether the master weights are PARAM, REMAINDER and TIES."""
        return REMAINDER in self.declared

    @property
    def adam_variant(self) -> AdamVariant:
        """The dtypes that the fused Adam would be given, if the bucket is trained."""
        dtypes = {name: buffer.dtype for name, buffer in self.declared.items()}
        master = dtypes.get(MASTER) or dtypes.get(REMAINDER)
        moments = dtypes.get(state_name("exp_avg"), torch.float32)
        weight = dtypes[PARAM] if master not in (None, dtypes[PARAM]) else None
        return AdamVariant(dtypes[GRAD], master or dtypes[PARAM], weight, moments)

    def tier(self, name: str) -> Tier:
        """Where a buffer is now."""
        return self._current(name).tier

    def resolve(self, name: str) -> str:
        """The buffer's own name, or that of the one that stands in for it."""
        while name not in self.declared:
            name = _STAND_INS[name]
        return name

    def declare(self, name: str, buffer: Buffer) -> None:
        """Add a buffer that the plan did not foresee."""
        self.declared = {**self.declared, name: buffer}

    def reserve_disk(self) -> None:
        """Allocate what is on the disk now, before something else can take the space."""
        for name in (name for name in self.declared if self.tier(name) is Tier.DISK):
            self[name]

    def shard(self, name: str) -> torch.Tensor:
        """The optimizer shard in a buffer, or in the one that stands in for it."""
        name = self.resolve(name)
        return self[name][self._optimizer_shard] if name == PARAM else self[name]

    def fragments(self, name: str) -> list[torch.Tensor]:
        """Each parameter's part of `shard`. That of an 8-bit buffer reads and writes as fp32."""
        if name not in self._views:
            with torch.inference_mode(False):
                shard, n = self.shard(name), self.declared.get(name, self.declared[PARAM]).block
                views = [shard[each.start // n : -(-each.stop // n)] for each in self._slices]
                if scales_name(name) in self.declared:
                    parts = map(Quantized, views, self.fragments(scales_name(name)))
                    views = [QuantizedView(each) for each in parts]
                self._views[name] = views
        return self._views[name]

    def master(self, index: int) -> torch.Tensor | SplitMaster:
        """Views of one fragment's master weights. An edited element loses its remainder now."""
        if not self.is_split:
            return self.fragments(MASTER)[index]
        master = SplitMaster(*(self.fragments(name)[index] for name in (PARAM, REMAINDER, TIES)))
        own = self._slices[index]
        if (unedited := self._unedited.pop((own.start, own.stop), None)) is not None:
            master.remainder.masked_fill_((master.weight != unedited).to(master.ties.device), 0)
        return master

    def write_param(self, where: slice, values: torch.Tensor) -> None:
        """Put the script's edit into one parameter's slice of PARAM."""
        self.expect_write(where)
        self[PARAM][where].copy_(values)

    def expect_write(self, where: slice) -> bool:
        """Keep the weights that a remainder belongs to. Returns whether that took a new copy."""
        ends = self._ends_in_shard(where)
        if is_new := REMAINDER in self._tensors and ends not in self._unedited:
            # The script may yet put the weights back, as after evaluating averaged ones.
            self._unedited[ends] = self.shard(PARAM)[slice(*ends)].clone()
        return is_new

    def cancel_write(self, where: slice) -> None:
        """Undo `expect_write`."""
        self._unedited.pop(self._ends_in_shard(where), None)

    def _ends_in_shard(self, where: slice) -> tuple[int, int]:
        elements = range(self.declared[PARAM].numel)
        own = overlap(elements[self._optimizer_shard], elements[where])[0]
        return own.start, own.stop

    def allocated(self) -> Iterator[tuple[Buffer, torch.Tensor]]:
        """The buffers that take memory or disk space now."""
        yield from ((self._current(name), tensor) for name, tensor in self._tensors.items())
        for tensor in self._unedited.values():
            yield self._current(PARAM)._replace(numel=len(tensor), category="optimizer"), tensor

    def swap(self, first: str, second: str) -> None:
        """Exchange the contents of two buffers that are declared alike, without a copy."""
        self._tensors[first], self._tensors[second] = self[second], self[first]
        self._views.clear()

    def offload(self, names: Iterable[str], pinned: bool) -> None:
        """Move those of these buffers that are on the device to the host, until `reload`."""
        for name in names:
            if self.tier(name) is Tier.DEVICE:
                on_host = self.declared[name]._replace(tier=Tier.HOST, is_pinned=pinned)
                self._offloaded[name] = on_host
                self._reallocate(name)

    def reload(self, names: Iterable[str] = ()) -> None:
        """Undo `offload`, for these buffers or else for all."""
        for name in list(names or self._offloaded):
            del self._offloaded[name]
            self._reallocate(name)

    def free_transient(self) -> None:
        """Let go of the buffers that last only until an update."""
        for name in [name for name in self._tensors if self.declared[name].is_transient]:
            del self._tensors[name]
            self._views.pop(name, None)

    def free(self, keep: Iterable[str] = ()) -> None:
        """Let go of all buffers but these."""
        self._tensors = {name: self._tensors[name] for name in keep}
        self._unedited.clear()
        self._views.clear()

    def _current(self, name: str) -> Buffer:
        return self._offloaded.get(name) or self.declared[name]

    def _reallocate(self, name: str) -> None:
        if name in self._tensors:
            self._tensors[name] = self._allocate(name).copy_(self._tensors[name])
            self._views.clear()
            if name == PARAM:
                self._unedited = {k: v.to(self[PARAM].device) for k, v in self._unedited.items()}

    def _allocate(self, name: str) -> torch.Tensor:
        buffer, accelerator = self._current(name), get_accelerator()
        with torch.inference_mode(False):
            if buffer.tier is Tier.DISK:
                return DiskView.empty(buffer.numel, buffer.dtype, buffer.folder)
            if buffer.tier is Tier.HOST:
                return accelerator.empty_host(buffer.numel, buffer.dtype, buffer.is_pinned)
            if name == PARAM:
                return self._empty_param(buffer.numel, buffer.dtype)
            return torch.empty(buffer.numel, dtype=buffer.dtype, device=accelerator.device())
