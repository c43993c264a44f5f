"""`ds_tensor`: a parameter's part of this rank's shard, lent to a script that may write to it."""

import weakref
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from zerocore.errors import UsageError
from zerocore.torch_internals import get_data, has_tensors, make_subclass, set_data
from zerocore.zero.aliases import move_to_private_copies
from zerocore.zero.disk.view import DiskView
from zerocore.zero.layout import overlap
from zerocore.zero.store import PARAM

if TYPE_CHECKING:
    from zerocore.zero.bucket import Bucket


class Loans:
    """Those of one bucket. A persistent parameter's shard is all of it."""

    def __init__(self, bucket: "Bucket") -> None:
        self.bucket = weakref.proxy(bucket)
        # Each lives as long as any tensor over it.
        self._storages = weakref.WeakValueDictionary[int, torch.UntypedStorage]()
        self._counts_at_loan: dict[int, int] = {}  # Where a split master keeps the old weights.
        self._is_on_host = False  # Because the script has moved it there.

    def lend(self, index: int) -> torch.Tensor:
        """A flat alias of the shard."""
        if isinstance(alias := self._alias(index), DiskView):  # Its extent counts the writes.
            return alias
        bucket, shard = self.bucket, make_subclass(_Shard, alias.data)
        vars(shard).update(fragment=bucket.fragments[index])
        bucket.edits.watch(index, shard)
        return shard

    def replace(self, index: int, value: torch.Tensor) -> torch.Tensor:
        """Set the shard, and return an alias of it. Earlier aliases keep the old values."""
        bucket, info = self.bucket, self.bucket.plan.infos[index]
        shard = self._alias(index)
        if (value.numel(), value.dtype) != (shard.numel(), shard.dtype):
            raise UsageError(
                f"The ds_tensor of {info.name} holds {shard.numel()} elements of {shard.dtype} on "
                f"this rank, but was given {value.numel()} of {value.dtype}. Start from its `data`."
            )
        if isinstance(shard, DiskView):
            bucket.write_shard(index, value.detach().reshape(-1))
            return shard
        if value.data_ptr() == shard.data_ptr():
            return shard
        device, value = shard.device, value.detach().reshape(-1)
        del shard
        if not bucket.plan.sharding.reshards:
            info.parameter.data = info.unflatten(value)
            return self._alias(index)
        if value.device != device:
            self.move(to_host=value.is_cpu)
        if (old := self._storages.pop(index, None)) is not None and has_tensors(old):
            move_to_private_copies([old])
        shard = self._alias(index)
        if not torch.equal(shard, value := value.to(shard.device)):
            bucket.write_shard(index, value)
        return shard

    def move(self, to_host: bool) -> None:
        """Move the whole shard to the host, which frees the device's memory, or back."""
        bucket = self.bucket
        if to_host == self._is_on_host or (
            to_host and (bucket.is_offloaded or bucket.is_unsharded)
        ):
            return
        bucket.drop_kept()
        if to_host:
            bucket.store.offload([PARAM], pinned=False)
        else:
            bucket.store.reload([PARAM])
        self._is_on_host = to_host
        self.forget()

    def forget(self) -> None:
        """The shard is in new memory, which no loan is over."""
        self._storages.clear()

    def renew(self) -> None:
        """Expect edits through the loans that have outlived an update."""
        self._counts_at_loan.clear()
        for index in list(self._storages):
            self._expect_write(index)

    def settle(self) -> None:
        """Free the old weights that were kept for loans which have ended without an edit."""
        if ended := [index for index in self._counts_at_loan if index not in self._storages]:
            counts = self.bucket.edits.counts()
            for index in ended:
                if self._counts_at_loan.pop(index) == counts[index]:
                    self.bucket.store.cancel_write(self._place(index))

    def _alias(self, index: int) -> torch.Tensor:
        bucket, info = self.bucket, self.bucket.plan.infos[index]
        if not bucket.plan.sharding.reshards:
            return info.flatten(info.parameter.detach())
        bucket.passes.before_write()
        self._expect_write(index)
        shard = bucket.store[PARAM][self._place(index)]
        if isinstance(shard, DiskView):
            bucket.order.kept.note_loan(token := torch.UntypedStorage())
            return DiskView(shard.extent, shard, token)
        if (storage := self._storages.get(index)) is None:
            start = int(shard.storage_offset()) * shard.itemsize
            storage = self._storages[index] = shard.untyped_storage()[start : start + shard.nbytes]
        bucket.order.kept.note_loan(storage)
        with torch.inference_mode(False):
            return shard.new_empty(0).set_(storage)

    def _expect_write(self, index: int) -> None:
        if self.bucket.store.expect_write(self._place(index)):
            self._counts_at_loan[index] = self.bucket.edits.counts()[index]

    def _place(self, index: int) -> slice:
        return overlap(self.bucket.param_range, self.bucket.plan.spans[index])[0]


class _Shard(torch.Tensor):
    """A `ds_tensor`. Only its `data` is not a plain tensor's."""

    __torch_function__ = nn.Parameter.__torch_function__  # type: ignore[assignment]

    @property
    def data(self) -> torch.Tensor:
        fragment, alias = vars(self)["fragment"], get_data(self)
        fragment.bucket.edits.watch(fragment.index, alias)
        return alias

    @data.setter
    def data(self, value: torch.Tensor) -> None:
        fragment, value = vars(self)["fragment"], value.detach()
        set_data(self, self.new_empty(0))  # Or it would be one of the earlier aliases.
        set_data(self, fragment.bucket.loans.replace(fragment.index, value))

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        return self.clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.detach().__reduce_ex__(protocol)
