"""What only some ranks need reaches only those."""

from unittest import mock

import pytest
import torch.distributed as dist

from tests.parity import Net, config_for, engine_for, mpu_of
from zerocore.comm import channel, control


@pytest.mark.parametrize("size", [1, 2, 7, 8, 1000])
def test_the_tree_reaches_every_rank_once_in_few_hops(size):
    depths = {0: 0}
    for node in range(size):
        for child in channel._place_in_tree(node, size)[1]:
            assert child not in depths and channel._place_in_tree(child, size)[0] == node
            depths[child] = depths[node] + 1
    assert sorted(depths) == list(range(size)) and 2 ** max(depths.values()) <= size


@pytest.mark.parametrize("is_split", [False, True])
def test_values_reach_any_set_of_receivers(ranks, is_split):
    def check():
        rank, split = dist.get_rank(), {"data": [[0, 2], [1, 3]], "model": [[0, 1], [2, 3]]}
        mpu = mpu_of(**split) if is_split else None
        with engine_for(Net(1), config_for(0), mpu=mpu) as engine:
            ours = engine.train_state.mesh.control("test")
            values = {0: "a\nb", 1: {"c": 1}, 3: "d" * 10**5}
            for receivers in ([], [0], [3], [1, 2], [0, 1, 2, 3]):
                gathered = ours.gather(values.get(rank), rank in receivers)
                assert list(gathered.items()) == list(values.items()) * (rank in receivers)

    ranks(4).run(check)


@pytest.mark.parametrize("in_background", [False, True])
@pytest.mark.parametrize("disks", [1, 2])
def test_only_keepers_read_the_records_of_a_save(ranks, tmp_path, disks, in_background):
    def check():
        received = []

        def spy(module):
            decode = module.decode
            return mock.patch.object(module, "decode", lambda d: received.append(d) or decode(d))

        settings = config_for(3, checkpoint={"use_node_local_storage": disks > 1})
        folder = tmp_path / str(dist.get_rank() * disks // 4)
        with engine_for(Net(1), settings) as engine, spy(channel), spy(control):
            saved = engine.save_checkpoint(folder, async_save=in_background)
            saved.wait() if in_background else None
        return sum(b".safetensors" in data for data in received)

    assert ranks(4).run(check) == [4, 0, 4 * (disks > 1), 0]


def test_a_step_in_which_all_succeed_makes_nothing_for_each_rank(ranks):
    def check():
        with engine_for(Net(1), config_for(0)) as engine:
            ours = engine.train_state.mesh.control("test")
            with mock.patch("zerocore.comm.order.by_rank", side_effect=AssertionError):
                return ours.run(dist.get_rank)

    assert ranks(2).run(check) == [0, 1]
