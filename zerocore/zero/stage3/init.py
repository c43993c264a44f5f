"""`zero.Init`: building a model that no single rank could hold."""

import weakref
from collections.abc import Iterable, Iterator
from contextlib import ContextDecorator, ExitStack, contextmanager
from typing import Any

import torch
from torch import nn
from torch.nn.modules import module as torch_module

from zerocore.accelerator import get_accelerator
from zerocore.comm.collectives import Collectives
from zerocore.comm.communicators import get_communicators
from zerocore.comm.control import Control
from zerocore.comm.world import ranks_of
from zerocore.config import Config, load_config
from zerocore.errors import ConfigError, RankMismatchError, UnsupportedError
from zerocore.parallel.mesh import shard_ranks
from zerocore.parallel.placement import Placement, mark_of
from zerocore.torch_internals import has_views
from zerocore.zero import adoption
from zerocore.zero.bucket import Bucket, BucketKey
from zerocore.zero.disk.agreement import failing_together
from zerocore.zero.layout import Sharding, lay_out
from zerocore.zero.params import ParamInfo, lookup
from zerocore.zero.plan import BucketPlan, Home, declare_param, weight_dtype
from zerocore.zero.stage3.from_pretrained import mend_from_pretrained
from zerocore.zero.stage3.sharded_param import is_sharded, unsharders
from zerocore.zero.store import PARAM, Tier

_open: list["Init"] = []


class Init(ContextDecorator):
    """Shards each parameter that is made in this block, so that only two layers are unsharded.

    Constructors run as usual, since a parameter is unsharded whenever they touch it; all ranks
    must run the same ones. The first rank's values are kept. With `module`, that model is sharded
    at once. The dtype is `dtype`, else the config's, else the model's own. A nested
    `Init(enabled=False)` suspends sharding. Shards go to the host or the disk as `remote_device`
    or the config's `offload_param` says.
    """

    def __init__(
        self,
        module: nn.Module | None = None,
        data_parallel_group: Any = None,
        mem_efficient_linear: bool = True,
        remote_device: str | None = None,
        pin_memory: bool = False,
        config_dict_or_path: Any = None,
        config: Any = None,
        enabled: bool = True,
        dtype: torch.dtype | None = None,
        mpu: Any = None,
        zero_param_parallel_group: Any = None,
        zero_quantized_weights: bool = False,
        zero_quantized_nontrainable_weights: bool = False,
        sequence_data_parallel_group: Any = None,
        param_swapper: Any = None,
        tensor_overrides: Any = None,
    ) -> None:
        self.enabled = enabled
        self._unsharded: dict[int, tuple[nn.Parameter, str]] = {}
        self._building: weakref.ref[nn.Module] | None = None
        self._undo = ExitStack()
        if not enabled:
            return
        if zero_quantized_weights or zero_quantized_nontrainable_weights:
            raise UnsupportedError(
                "zero.Init does not quantize weights. Leave those arguments out."
            )
        if param_swapper is not None:
            raise UnsupportedError('zero.Init takes no param_swapper. Use remote_device="nvme".')

        source = config_dict_or_path if config is None else config
        settings = load_config({} if source is None else source)
        self._dtype = dtype or weight_dtype(settings)
        self._home = _home(remote_device, pin_memory, settings)
        if self._home.tier is Tier.DISK:
            get_accelerator().cache_freed_memory(False)
        communicators = get_communicators()
        group = sequence_data_parallel_group or data_parallel_group
        self._ranks = ranks_of(group) if group else shard_ranks(mpu)
        communicators.make_orders([self._ranks])
        self._order = communicators.order(self._ranks)
        self._collectives = communicators.collectives(self._order, [(self._order.rank,)])
        if module is not None:
            self._note_module(module, "")
            self._shard(list(self._unsharded))

    def __enter__(self) -> "Init":
        if self.enabled:
            mend_from_pretrained()
            enter, device = self._undo.enter_context, get_accelerator().device()
            enter(torch_module.register_module_parameter_registration_hook(self._on_parameter))
            enter(torch_module.register_module_module_registration_hook(self._on_module))
            enter(_parameters_from_sharded())
            # Unsharded parameters are on the device, and a constructor may mix them with new ones.
            if torch.get_default_device().type == "cpu" != device.type:
                enter(device)
            unsharders.append(self)
            self._undo.callback(unsharders.remove, self)
        _open.append(self)
        return self

    def __exit__(self, kind: Any, error: Any, traceback: Any) -> None:
        if self in _open:
            self._end(failed=error is not None)

    def _end(self, failed: bool) -> None:
        _open.remove(self)
        self._undo.close()
        if not failed:
            self._shard(list(self._unsharded))
        self._unsharded.clear()

    def is_active(self) -> bool:
        """Constructors may use any parameter."""
        return True

    def unshard(self, parameters: list[nn.Parameter]) -> None:
        """Unshard parameters, in place of those that are no longer in use."""
        self._shard_idle()
        for parameter in parameters:
            if is_sharded(parameter):
                self._unsharded[id(parameter)] = (parameter, parameter.ds_name)  # type: ignore[attr-defined]
                value = adoption.current_value(parameter).to(parameter.dtype, copy=True)
                adoption.make_ordinary(parameter, value)

    def _on_parameter(self, module: nn.Module, name: str, parameter: nn.Parameter | None) -> None:
        if _open[-1] is not self or parameter is None:
            return
        if self._building is None or self._building() is not module:
            # The last module stays unsharded, since a wrapper may be rebuilding its parameters.
            last = self._building() if self._building else None
            self._shard_idle(spared=last.parameters(recurse=False) if last is not None else ())
            self._building = weakref.ref(module)
        self._note(parameter, f"{type(module).__name__}.{name}")

    def _on_module(self, parent: nn.Module, name: str, child: nn.Module | None) -> None:
        # A deep copy brings parameters that were never registered.
        if _open[-1] is self and child is not None:
            self._note_module(child, f"{name}.")

    def _note_module(self, module: nn.Module, prefix: str) -> None:
        for name, parameter in module.named_parameters():
            self._note(parameter, prefix + name)

    def _note(self, parameter: nn.Parameter, name: str) -> None:
        if lookup(parameter) or parameter.is_meta or nn.parameter.is_lazy(parameter):
            return
        if self._dtype and parameter.is_floating_point():
            parameter.data = parameter.data.to(self._dtype)
        self._unsharded.setdefault(id(parameter), (parameter, name))

    def _shard_idle(self, spared: Iterable[nn.Parameter] = ()) -> None:
        """Shard the parameters, except any that the constructor still has a view of."""
        busy = {*map(id, spared), *(key for key, (p, _) in self._unsharded.items() if has_views(p))}
        self._shard([key for key in self._unsharded if key not in busy])

    def _shard(self, keys: Iterable[int]) -> None:
        for key in keys:
            parameter, name = self._unsharded.pop(key)
            if mark_of(parameter):
                continue
            described = f"{name} of shape {list(parameter.shape)}"
            by_rank = self._order.all_gather_object("zero.Init", described)
            for rank, other in by_rank.items():
                if other != by_rank[self._ranks[0]]:
                    raise RankMismatchError(
                        f"The ranks have different models: rank {self._ranks[0]} built "
                        f"{by_rank[self._ranks[0]]} where rank {rank} built {other}. Use "
                        "zerocore.mark_local on a layer that is meant to differ."
                    )
            shard_alone(parameter, name, self._collectives, self._home)


@contextmanager
def _parameters_from_sharded() -> Iterator[None]:
    """Let `nn.Parameter(weight)` take a sharded weight, as `weight_norm` has it do.

    It looks at the weight's class before it calls any torch function, which would unshard it.
    """
    usual = vars(nn.Parameter)["__new__"]

    def new(cls: type, data: torch.Tensor | None = None, *args: Any, **kwargs: Any) -> Any:
        if data is not None and is_sharded(data):
            data = data.detach()
        return usual(cls, data, *args, **kwargs)

    nn.Parameter.__new__ = staticmethod(new)  # type: ignore[assignment]
    try:
        yield
    finally:
        nn.Parameter.__new__ = usual  # type: ignore[method-assign]


def _home(remote_device: str | None, pinned: bool, config: Config) -> Home:
    section = config.zero_optimization.offload_param
    if "nvme" not in (remote_device, section.device):
        return Home(
            Tier.HOST if "cpu" in (remote_device, section.device) else Tier.DEVICE, pinned, ""
        )
    if not section.nvme_path:
        raise ConfigError(
            'zero.Init(remote_device="nvme") needs a folder. Pass a config that has '
            "zero_optimization.offload_param.nvme_path."
        )
    return Home(Tier.DISK, pinned, section.nvme_path)


def shard_alone(parameter: nn.Parameter, name: str, group: Collectives, home: Home) -> None:
    """Shard one parameter as a bucket of its own, from the first rank's value."""
    info = ParamInfo(
        parameter, name, parameter.shape, parameter.dtype, Placement(group.ranks, group.size)
    )
    (layout,) = lay_out([info.numel], info.numel, group.size)
    sharding = Sharding(group.ranks, group.size, group.size, reshards=True)
    plan = BucketPlan.of([info], layout, sharding, stage=3)
    buffers = {PARAM: declare_param(plan, home)}
    with failing_together(Control("zero.Init", [group.order]), home.tier is Tier.DISK):
        adoption.fill(Bucket(plan, buffers, group, BucketKey(group.order.next_serial())))
    adoption.return_freed_memory(plan.numel)


def end_construction() -> None:
    """End any `Init` block that is still open, since an engine is about to take the parameters."""
    while _open:
        _open[-1]._end(failed=False)


def shard_pending(parameters: Iterable[torch.Tensor]) -> None:
    """Shard those of `parameters` that an open `Init` has not sharded yet."""
    wanted = set(map(id, parameters))
    for init in _open:
        init._shard([key for key in init._unsharded if key in wanted])
