"""Features that zerocore lacks, but that scripts import whether or not they use them."""

from typing import Any, ClassVar

from zerocore.errors import UnsupportedError


class _Refused:
    """Can be imported, subclassed and tested for, but not made."""

    feature: ClassVar[str]
    instead: ClassVar[str]

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        raise UnsupportedError(
            f"In this job `deepspeed` is zerocore, which does not support {cls.feature}. Use "
            f"{cls.instead}, or launch with --no_deepspeed_alias to get an installed DeepSpeed."
        )


def _refused(name: str, feature: str, instead: str = "ZeRO stage 3") -> type:
    return type(name, (_Refused,), {"feature": feature, "instead": instead})


InferenceEngine = _refused("InferenceEngine", "the inference engine")
LayerSpec = _refused("LayerSpec", "pipeline modules")
MoE = _refused("MoE", "DeepSpeed's MoE layers")
PipelineEngine = _refused("PipelineEngine", "pipeline modules")
PipelineModule = _refused("PipelineModule", "pipeline modules")
TiedLayerSpec = _refused("TiedLayerSpec", "pipeline modules")

DataEfficiency = _refused("DataEfficiency", "curriculum learning", "a collate_fn")
Elasticity = _refused("Elasticity", "elastic batch sizing", "a fixed train_batch_size")
OnebitAdam = _refused("OnebitAdam", "1-bit Adam", "FusedAdam")
OnebitLamb = _refused("OnebitLamb", "1-bit Lamb", "FusedLamb")
TiledLinear = _refused("TiledLinear", "TiledLinear", "a ModuleList of smaller nn.Linear layers")
ZeroOneAdam = _refused("ZeroOneAdam", "0/1 Adam", "FusedAdam")
