"""DeepSpeed's formulas for model state, with its numbers. `plan` counts the activations too."""

from torch import nn

from zerocore.errors import UsageError
from zerocore.zero.stage3.sharded_param import full_shape

_CAVEAT = (
    "Activations are left out, and they often outweigh all of this. `zerocore plan` counts them."
)


def estimate_zero2_model_states_mem_needs(
    total_params: float,
    num_gpus_per_node: int = 1,
    num_nodes: int = 1,
    cpu_offload: bool = True,
    additional_buffer_factor: float = 1.5,
) -> tuple[int, int]:
    """Bytes for each host and each GPU at stage 2, with Adam in mixed precision."""
    print(_CAVEAT)
    return _stage2(
        total_params, num_gpus_per_node, num_nodes, cpu_offload, additional_buffer_factor
    )


def estimate_zero3_model_states_mem_needs(
    total_params: float,
    largest_layer_params: float,
    num_gpus_per_node: int = 1,
    num_nodes: int = 1,
    cpu_offload: bool = True,
    cpu_offload_params: bool = True,
    zero_init: bool = True,
    additional_buffer_factor: float = 1.5,
) -> tuple[int, int, int]:
    """Bytes for each host, each GPU and the largest layer at stage 3."""
    print(_CAVEAT)
    job = (total_params, largest_layer_params, num_gpus_per_node, num_nodes)
    sizes = _stage3(*job, cpu_offload, cpu_offload_params, zero_init, additional_buffer_factor)
    return *sizes, int(4 * largest_layer_params)


def estimate_zero2_model_states_mem_needs_all_cold(
    total_params: float,
    num_gpus_per_node: int = 1,
    num_nodes: int = 1,
    additional_buffer_factor: float = 1.5,
) -> None:
    """Print the stage 2 estimate with and without offload."""
    rows = {
        f"offload_optimizer={_device(offload)}": _stage2(
            total_params, num_gpus_per_node, num_nodes, offload, additional_buffer_factor
        )
        for offload in (True, False)
    }
    _print_table(f"{total_params:,.0f} parameters", num_gpus_per_node, num_nodes, rows)


def estimate_zero3_model_states_mem_needs_all_cold(
    total_params: float,
    largest_layer_params: float,
    num_gpus_per_node: int = 1,
    num_nodes: int = 1,
    additional_buffer_factor: float = 1.5,
) -> None:
    """Print the stage 3 estimate for each kind of offload, with and without `zero.Init`."""
    job = (total_params, largest_layer_params, num_gpus_per_node, num_nodes)
    rows = {
        f"offload_param={_device(weights)}, offload_optimizer={_device(state)}, "
        f"zero_init={init:d}": _stage3(*job, state, weights, init, additional_buffer_factor)
        for weights, state in ((True, True), (False, True), (False, False))
        for init in (True, False)
    }
    model = f"{total_params:,.0f} parameters ({largest_layer_params:,.0f} in the largest layer)"
    _print_table(model, num_gpus_per_node, num_nodes, rows)


def estimate_zero2_model_states_mem_needs_all_live(
    model: nn.Module,
    num_gpus_per_node: int = 1,
    num_nodes: int = 1,
    additional_buffer_factor: float = 1.5,
) -> None:
    """The same table for a model, which may be sharded or on the meta device."""
    estimate_zero2_model_states_mem_needs_all_cold(
        _count(model), num_gpus_per_node, num_nodes, additional_buffer_factor
    )


def estimate_zero3_model_states_mem_needs_all_live(
    model: nn.Module,
    num_gpus_per_node: int = 1,
    num_nodes: int = 1,
    additional_buffer_factor: float = 1.5,
) -> None:
    """The same table for a model, which may be sharded or on the meta device."""
    largest = max(_count(module, recurse=False) for module in model.modules())
    estimate_zero3_model_states_mem_needs_all_cold(
        _count(model), largest, num_gpus_per_node, num_nodes, additional_buffer_factor
    )


def _stage2(
    total: float, per_node: int, nodes: int, offload: bool, factor: float
) -> tuple[int, int]:
    gpus = _gpu_count(per_node, nodes)
    if offload:
        return int(total * max(4 * gpus, 16) * factor), int(2 * total)
    return int(4 * total * per_node * factor), int(2 * total + 18 * total / gpus)


def _stage3(
    total: float,
    largest: float,
    per_node: int,
    nodes: int,
    offloads_state: bool,
    offloads_weights: bool,
    zero_init: bool,
    factor: float,
) -> tuple[int, int]:
    # Of the 18 bytes that each parameter takes, this many are on the host.
    offloaded = (18 if offloads_weights else 16) if offloads_state else 0
    gpu = 4 * largest + (18 - offloaded) * total / _gpu_count(per_node, nodes)
    host = offloaded * total / nodes
    if not zero_init:  # Each rank first builds the whole model in fp32.
        host = max(host, 4 * total * per_node)
    elif not offloaded:
        host = 4 * largest * per_node
    return int(host * factor), int(gpu)


def _gpu_count(per_node: int, nodes: int) -> int:
    if per_node < 1 or nodes < 1:
        raise UsageError(f"num_gpus_per_node is {per_node} and num_nodes {nodes}. Use 1 or more.")
    return per_node * nodes


def _count(module: nn.Module, recurse: bool = True) -> int:
    return sum(full_shape(parameter).numel() for parameter in module.parameters(recurse))


def _device(offloaded: bool) -> str:
    return "cpu" if offloaded else "none"


def _print_table(model: str, per_node: int, nodes: int, rows: dict[str, tuple[int, int]]) -> None:
    print(f"Weights, gradients and optimizer state of {model}")
    print(f"on {nodes} node(s) with {per_node} GPU(s) each:")
    print(f"{'per host':>11} | {'per GPU':>11} | options")
    for options, (host, gpu) in rows.items():
        print(f"{host / 2**30:7.2f} GiB | {gpu / 2**30:7.2f} GiB | {options}")
    print(_CAVEAT)
