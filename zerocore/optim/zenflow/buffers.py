"""What ZenFlow keeps in a bucket's store."""

import torch

from zerocore.config import Config
from zerocore.zero.plan import BucketPlan, named_dtype
from zerocore.zero.store import GRAD, MASTER, PARAM_COPY, Buffer, Store, Tier, state_name

_MOMENTS = state_name("exp_avg"), state_name("exp_avg_sq")
_SUM, _RESULT = "zenflow.sum", "zenflow.result"
_ARRIVALS, _ROUNDED = ("zenflow.arrival", "zenflow.second_arrival"), "zenflow.rounded"


def declare_buffers(
    plan: BucketPlan, offloaded: dict[str, Buffer], config: Config
) -> dict[str, Buffer]:
    """ZenFlow's buffers, from those of plain offload.

    The gradient stays on the device and there is no copy of the weights, since ZenFlow moves only
    the parts of both that it needs.
    """
    settings = config.zero_optimization.zenflow
    assert settings is not None
    buffers = {name: buffer for name, buffer in offloaded.items() if name != PARAM_COPY}
    sent = named_dtype(config.communication_data_type) or plan.dtype
    summed = named_dtype(config.data_types.grad_accum_dtype)
    grad = buffers[GRAD]._replace(dtype=summed or torch.promote_types(plan.dtype, sent))
    buffers[GRAD] = grad._replace(tier=Tier.DEVICE, is_transient=True)
    arrivals = _ARRIVALS[: 2 if settings.overlap_step and grad.dtype.itemsize == 2 else 1]
    buffers |= dict.fromkeys(arrivals, grad._replace(category="buffers"))
    # These all take turns, so they are pinned if the weights are uploaded from one.
    is_rounded = plan.dtype != plan.master_dtype
    wide = buffers[_MOMENTS[0]]._replace(is_pinned=grad.is_pinned and not is_rounded)
    buffers |= dict.fromkeys((MASTER, *_MOMENTS), wide)
    buffers[_SUM] = wide._replace(category="gradients")
    if settings.overlap_step:
        buffers[_RESULT] = wide._replace(category="buffers")
    if is_rounded:
        buffers[_ROUNDED] = grad._replace(dtype=plan.dtype, category="buffers")
    # For the planner. DeviceSide allocates these itself, to fit each selection.
    selected = wide._replace(numel=int(wide.numel * settings.topk_ratio), tier=Tier.DEVICE)
    tier = Tier.HOST if settings.offload else Tier.DEVICE
    buffers["zenflow.selected_master"] = selected
    buffers["zenflow.selected_moments"] = selected._replace(numel=2 * selected.numel, tier=tier)
    return buffers


class HostBuffers:
    """Those on the host, each as long as the optimizer shard.

    With overlap, three take turns: a window's sum is overwritten by its result, that becomes the
    master, and the old master's memory takes a later sum. So nothing is copied or zeroed.
    """

    def __init__(self, store: Store) -> None:
        self._store = store
        self.takes_turns = _RESULT in store.declared
        self.is_pinned = store.declared[GRAD].is_pinned  # What is copied at every step is.
        self.arrivals = [store[name] for name in _ARRIVALS if name in store.declared]
        self.rounded = store[_ROUNDED] if _ROUNDED in store.declared else None  # The result's.
        for name in (*_MOMENTS, _SUM):
            store[name].zero_()
        self.result.copy_(self.master)

    @property
    def master(self) -> torch.Tensor:
        """What the weights were last made from."""
        return self._store[MASTER]

    @property
    def exp_avg(self) -> torch.Tensor:
        return self._store[_MOMENTS[0]]

    @property
    def exp_avg_sq(self) -> torch.Tensor:
        return self._store[_MOMENTS[1]]

    @property
    def result(self) -> torch.Tensor:
        """The master to come. Without overlap it is the same tensor."""
        return self._store[_RESULT if self.takes_turns else MASTER]

    @property
    def window_sum(self) -> torch.Tensor:
        """It means something only for the parameters that have had a gradient in the window."""
        return self._store[_SUM]

    @property
    def adam_state(self) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """What goes along with an element that changes sides."""
        return self.master, self.exp_avg, self.exp_avg_sq

    def close_window(self) -> torch.Tensor:
        """Take the window's sum. With overlap that is `result` from now on."""
        total = self.window_sum
        if self.takes_turns:
            self._store.swap(_SUM, _RESULT)
        return total

    def replace_with_sum(self, index: int) -> None:
        """Exchange one of `adam_state` with `window_sum`, in which its new form has been made."""
        self._store.swap(_SUM, (MASTER, *_MOMENTS)[index])

    def promote_result(self) -> None:
        """Make the result the master."""
        if self.takes_turns:
            self._store.swap(MASTER, _RESULT)
