"""The private names of torch's that zerocore relies on, so that a new torch breaks one file."""

import operator
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from datetime import timedelta
from types import CodeType
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch._C import _functorch
from torch._C._dynamo import eval_frame
from torch._functorch import eager_transforms
from torch._subclasses.fake_tensor import (
    DataDependentOutputException,
    DynamicOutputShapeException,
    FakeTensor,
    FakeTensorMode,
    in_kernel_invocation_manager,
)
from torch.distributed.distributed_c10d import _get_default_timeout
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks
from torch.utils._device import _device_constructors
from torch.utils._python_dispatch import TorchDispatchMode, is_traceable_wrapper_subclass
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map, tree_map_only, tree_unflatten

__all__ = [
    "DataDependentOutputException",
    "DynamicOutputShapeException",
    "FakeTensor",
    "FakeTensorMode",
    "TorchDispatchMode",
    "in_kernel_invocation_manager",
    "tree_flatten",
    "tree_leaves",
    "tree_map",
    "tree_map_only",
    "tree_unflatten",
]

_Function = TypeVar("_Function", bound=Callable[..., Any])

FAKE_TENSOR_LOGGER = "torch._subclasses.fake_tensor"

#: A block in which tensor subclasses intercept nothing.
as_plain_tensors = torch._C.DisableTorchFunctionSubclass
#: Get and set `.data` without going through a subclass's property.
get_data: Callable[[torch.Tensor], torch.Tensor] = torch._C.TensorBase.data.__get__  # type: ignore[attr-defined]
set_data: Callable[[torch.Tensor, torch.Tensor], None] = torch._C.TensorBase.data.__set__  # type: ignore[attr-defined]
#: The same for `.grad`.
get_grad: Callable[[torch.Tensor], torch.Tensor | None] = torch._C.TensorBase.grad.__get__  # type: ignore[union-attr]
set_grad: Callable[[torch.Tensor, torch.Tensor | None], None] = torch._C.TensorBase.grad.__set__  # type: ignore[union-attr]
has_storage = torch._C._has_storage
storage_id: Callable[[torch.Tensor], int] = torch._C._storage_address  # type: ignore[attr-defined]
#: Exchanges the memory of two storages, and so of all their tensors. torch 2.11 has none.
swap_memory = getattr(torch.UntypedStorage, "_swap_data_ptr_", None)
#: An alias of another class. Unlike `as_subclass` it is no view, and so keeps no base alive.
make_subclass = torch.Tensor._make_subclass
weight_norm = torch._weight_norm
#: Exchange all that two tensors are, gradients and hooks included, but for their Python attributes.
swap_contents = torch._C._swap_tensor_impl
is_profiling = torch._C._autograd._profiler_enabled
#: A module's dicts of children and of parameters.
own_members = operator.attrgetter("_modules", "_parameters")
#: What calling a module runs: its hooks and `forward`, or else the override that `compile` sets.
call_with_hooks = operator.attrgetter("_call_impl")
call_override = operator.attrgetter("_compiled_call_impl")
#: What `Module.to` and its like run.
module_conversion = torch.nn.Module._apply

#: The backward that is running on this thread, or -1.
current_graph_task = torch._C._current_graph_task_id
current_autograd_node = torch._C._current_autograd_node

#: A block in which `torch.func`'s transforms wrap and check nothing.
outside_transforms = torch._C._DisableFuncTorch  # type: ignore[attr-defined]
wrap_for_grad = _functorch._wrap_for_grad
disable_saved_tensors_hooks = torch._C._autograd._saved_tensors_hooks_disable
enable_saved_tensors_hooks = torch._C._autograd._saved_tensors_hooks_enable
why_saved_tensors_hooks_are_disabled = (
    torch._C._autograd._saved_tensors_hooks_get_disabled_error_message
)

# torch 2.13 renamed both.
all_gather_single = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
reduce_scatter_single = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor


def after_graph_task(callback: Callable[[], None]) -> None:
    """Have autograd call this when the running backward has no node left."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def top_saved_tensors_hooks() -> tuple[Any, Any] | None:
    """The pack and unpack hooks in force, if there are any, even while the compiler traces."""
    return torch._C._autograd._top_saved_tensors_default_hooks(True)


def is_transform_wrapper(tensor: torch.Tensor) -> bool:
    """Whether a running `torch.func.grad`, or one of its kind, has wrapped it."""
    return _functorch.is_gradtrackingtensor(tensor) and _functorch.maybe_get_level(tensor) > 0


def rewrapped(wrapper: torch.Tensor) -> torch.Tensor:
    """Another with the same contents, and with no history in that transform."""
    return wrap_for_grad(_functorch.get_unwrapped(wrapper), _functorch.maybe_get_level(wrapper))


@contextmanager
def replace_transform_steps(disable_hooks: Any, wrap: Any) -> Iterator[None]:
    """A block in which these stand in for `disable_saved_tensors_hooks` and `wrap_for_grad`."""

    def install(disable_hooks: Any, wrap: Any) -> None:
        torch._C._autograd._saved_tensors_hooks_disable = disable_hooks
        eager_transforms._wrap_for_grad = wrap

    install(disable_hooks, wrap)
    try:
        yield
    finally:
        install(disable_saved_tensors_hooks, wrap_for_grad)


def post_accumulate_hooks(parameter: torch.Tensor) -> dict[int, Any]:
    """In the order in which they run."""
    with as_plain_tensors():
        return parameter._post_accumulate_grad_hooks


def wrapper_tensor(
    kind: type, shape: Any, strides: Any, offset: int, dtype: torch.dtype, device: torch.device
) -> Any:
    """A tensor of a subclass, without memory. Its `__torch_dispatch__` has to run every op."""
    return torch.Tensor._make_wrapper_subclass(
        kind, shape, strides, offset, dtype=dtype, device=device
    )


def written_arguments(op: Any, args: Any, kwargs: dict[str, Any]) -> list[Any]:
    """Those that a call of an ATen op changes in place."""
    declared = op._schema.arguments
    given = dict(zip((each.name for each in declared), args, strict=False)) | kwargs
    return tree_leaves([given.get(each.name) for each in declared if each.is_write])


def is_being_compiled() -> bool:
    """Whether the compiler is at work on this thread, be it tracing or looking at inputs."""
    return torch._guards.CompileContext.try_get() is not None


def break_graph_if_tracing(caller: CodeType, why: str) -> None:
    """In a tensor's property: if the compiler reads it for traced code, have Python run that."""
    if caller.co_name == "dynamic_getattr" and is_being_compiled():
        raise torch._dynamo.exc.Unsupported(why)


def has_views(tensor: torch.Tensor) -> bool:
    """Whether other tensors share its storage."""
    return has_tensors(tensor.untyped_storage(), known=1)


def has_tensors(storage: torch.UntypedStorage, known: int = 0) -> bool:
    """Whether more than `known` tensors are over it."""
    return torch._C._storage_Use_Count(storage._cdata) > 1 + known  # One use is the object's.


def version_witness(tensor: torch.Tensor) -> torch.Tensor:
    """A tensor that shares this one's version counter, and none of its memory."""
    with torch._C.DisableTorchFunction(), torch._C._DisableFuncTorch():
        witness = tensor.detach()
        with torch.inference_mode(False):
            set_data(witness, witness.new_empty(0))
    return witness


def register_stand_in(wrapper: Callable[..., Any], original: Callable[..., Any]) -> None:
    """Prepare torch's tables of functions for a `wrapper` that will take the original's name."""
    _device_constructors()  # Filled on first use.
    if name := torch.jit._builtins._find_builtin(original):
        torch.jit._builtins._register_builtin(wrapper, name)


def set_call_override(module: torch.nn.Module, call: Callable[..., Any] | None) -> None:
    """Have a call of the module run `call`. One that `torch.compile` traces does not."""
    vars(module)["_compiled_call_impl"] = call


def is_compile_wrapper(module: torch.nn.Module) -> bool:
    """Whether it is what `torch.compile(module)` returns."""
    return "_orig_mod" in module._modules


def between_graphs(function: _Function) -> _Function:
    """`torch.compiler.disable`, without importing the compiler until the first call."""
    return torch._disable_dynamo(function)  # type: ignore[return-value]


def before_compiling(callback: Callable[[Any], None]) -> None:
    """Have the compiler call this before it traces anything, until the compiler is reset."""
    if callback not in torch._dynamo.callback_handler.start_callbacks:
        torch._dynamo.callback_handler.register_start_callback(callback)


def end_graph(reason: str) -> None:
    """A graph break, in code that the compiler is tracing."""
    torch._dynamo.graph_break(msg=reason)


def keep_out_of_graphs(tensor_class: type) -> None:
    """Have the compiler take tensors of exactly this class for ordinary objects."""
    torch._dynamo.config.nontraceable_tensor_subclasses.add(tensor_class)


def side_effects_in_checkpoints() -> AbstractContextManager[Any]:
    """A block in which a traced checkpoint may change Python objects, in forward only."""
    return torch._dynamo.config.patch(skip_fwd_side_effects_in_bwd_under_checkpoint=True)


def with_side_effects(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """The same for one call, made inside a checkpoint that the compiler is tracing."""
    utils = torch._dynamo.utils
    return utils._disable_side_effect_safety_checks_for_current_subtracer(function, *args, **kwargs)


def never_a_graph(callees_too: bool = True) -> Callable[[_Function], _Function]:
    """Keep the compiler from starting a graph at a function. It adds nothing to a call's time."""
    actions = eval_frame._FrameAction
    callees = actions.SKIP if callees_too else actions.DEFAULT

    def mark(function: _Function) -> _Function:
        strategy = eval_frame._FrameExecStrategy(actions.SKIP, callees)
        eval_frame.set_code_exec_strategy(function.__code__, strategy)
        return function

    return mark


def step_hooks(optimizer: torch.optim.Optimizer) -> list[dict[int, Callable[..., Any]]]:
    """The hooks of its `step`, in their order: two dicts that run before it, and two after."""
    before, after = optimizer._optimizer_step_pre_hooks, optimizer._optimizer_step_post_hooks
    return [_global_optimizer_pre_hooks, before, after, _global_optimizer_post_hooks]


def replaced_step(optimizer: torch.optim.Optimizer) -> Any:
    """The function that was assigned to the object's `step`, if any. A scheduler's is left out."""
    step = vars(optimizer).get("step")
    if hasattr(step, "_wrapped_by_lr_sched"):
        step = getattr(step, "__wrapped__", step)
    step = getattr(step, "__func__", step)
    return None if any(vars(kind).get("step") is step for kind in type(optimizer).__mro__) else step


def can_have_hooks(optimizer: torch.optim.Optimizer) -> bool:
    """Whether torch's constructor has run, which some wrappers leave out."""
    return hasattr(optimizer, "_optimizer_load_state_dict_pre_hooks")


def pickled_tensor(storage: torch.UntypedStorage, dtype: torch.dtype, shape: torch.Size) -> Any:
    """What `__reduce_ex__` gives for a row-major host tensor, whatever `storage`'s device."""
    is_typed = dtype in torch.storage._dtype_to_storage_type_map()
    typed = torch.storage.TypedStorage(
        wrap_storage=storage, dtype=dtype if is_typed else torch.uint8, _internal=True
    )
    typed._fake_device = torch.device("cpu")  # type: ignore[attr-defined]
    layout: tuple[Any, ...] = (
        typed,
        0,
        tuple(shape),
        torch.empty(shape, device="meta").stride(),
        False,
        OrderedDict(),
    )
    if is_typed:
        return torch._utils._rebuild_tensor_v2, layout
    return torch._utils._rebuild_tensor_v3, (*layout, dtype)


def sequence_number(group: Any) -> int:
    """How many collectives this rank has launched on a process group."""
    return group._get_sequence_number_for_group()


def group_timeout(group: Any) -> timedelta | None:
    """What a process group was made with, unless that is its backend's default."""
    backend = group._get_backend(group._device_types[0]) if group._device_types else None
    timeout = getattr(getattr(backend, "options", None), "_timeout", None)
    is_default = timeout == _get_default_timeout(torch.distributed.get_backend(group))
    return None if is_default else timeout


def version_of(tensor: torch.Tensor) -> int:
    """A number that grows with each in-place change."""
    return 0 if tensor.is_inference() else tensor._version


def inner_tensors(tensor: torch.Tensor) -> list[torch.Tensor]:
    """Those that hold a wrapper subclass's memory, or else the tensor itself."""
    if not is_traceable_wrapper_subclass(tensor):
        return [tensor]
    return [getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]]


def mark_as_stepped(optimizer: torch.optim.Optimizer) -> None:
    """torch's schedulers warn unless they see this, and the fused op never sets it."""
    optimizer._opt_called = True  # type: ignore[attr-defined]


def scoped_library(namespace: str, kind: str) -> Any:
    """A `torch.library.Library` whose registrations end with its `with` block."""
    return torch.library._scoped_library(namespace, kind)
