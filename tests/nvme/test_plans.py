"""The planner counts the disk as the engine fills it, and offers it last."""

from torch import nn

from tests.nvme.disks import BOTH, config_on
from tests.parity import Net, engine_for
from zerocore.memory import plan


def test_the_plan_has_the_bytes_that_the_engine_reserves(ranks, tmp_path):
    def reserved(config):
        with engine_for(Net(), config, None) as engine:
            return engine.memory_report().disk

    for layout, kind, bf16 in [(BOTH, "AdamW", True), ((2, "nvme", "none"), "Lion", False)]:
        config = config_on(tmp_path, *layout, optimizer={"type": kind}, bf16={"enabled": bf16})
        planned = plan(Net, config=config, ranks=2)
        assert planned.disk == ranks(2).run(reserved, config)[0] * 2
        assert planned.disk.optimizer and not planned.host.optimizer + planned.device.optimizer
        assert "host's disk" in str(planned) and planned.to_dict()["disk"]["total"]


def test_it_is_offered_only_when_the_host_is_too_small():
    def deep():
        return nn.Sequential(*(nn.Linear(4096, 4096) for _ in range(24)))  # 6 GiB to train.

    def remedies(host):
        limits = {"device_memory": "1GiB", "host_memory": host, "device": "gpu"}
        found = plan(deep, ["4096"], {"train_batch_size": 1}, **limits).remedies
        return [(each.changes, each.peak) for each in found]

    roomy, ((changes, peak), *_) = remedies("64GiB"), remedies("1GiB")
    assert roomy and not any(peak.disk.total for _, peak in roomy)
    for key in ("offload_optimizer", "offload_param"):
        assert changes[f"zero_optimization.{key}.device"] == "nvme"
        assert changes[f"zero_optimization.{key}.nvme_path"]
    assert peak.disk.total >= 6 * 2**30 and 0 < peak.host.total <= 2**30
