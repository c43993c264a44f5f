from hypothesis import given, settings
from hypothesis import strategies as st

from zerocore.comm.gradient_buffer import cut_around
from zerocore.zero.layout import (
    ALIGNMENT,
    LARGE_SHARD,
    PAGE,
    Sharding,
    lay_out,
    overlap,
)

seeded = settings(derandomize=True, database=None, deadline=None)
sizes = st.lists(st.sampled_from([0, 1, 15, 16, 17]) | st.integers(0, 300), max_size=12)


@st.composite
def shardings(draw):
    param_shards, replicas = draw(st.integers(1, 4)), draw(st.integers(1, 3))
    ranks = tuple(range(3, 3 + 2 * param_shards * replicas, 2))
    is_stage_0 = param_shards == 1 and draw(st.booleans())
    return Sharding(ranks, param_shards, 1 if is_stage_0 else len(ranks))


@seeded
@given(sizes, st.integers(1, 500), st.integers(1, 7))
def test_every_tensor_has_its_own_aligned_place(sizes, limit, shards):
    layouts = lay_out(sizes, limit, shards)
    assert [index for layout in layouts for index in layout.members] == list(range(len(sizes)))
    assert [len(span) for layout in layouts for span in layout.spans] == sizes
    for layout in layouts:
        end = 0
        for span in layout.spans:
            assert span.start % ALIGNMENT == 0 and 0 <= span.start - end < ALIGNMENT
            end = span.stop
        assert end <= limit or len(layout.spans) == 1
        assert layout.numel % (ALIGNMENT * shards) == 0
        assert 0 <= layout.numel - end <= ALIGNMENT * shards


@seeded
@given(st.integers(LARGE_SHARD, 2**33), st.integers(1, 7))
def test_large_shards_are_wunsent_pages(shard, shards):
    (layout,) = lay_out([shard * shards], 1, shards)
    assert layout.numel % (PAGE * shards) == 0 and 0 <= layout.numel // shards - shard < PAGE


@seeded
@given(sizes, shardings())
def test_owners_hold_each_element_once(sizes, sharding):
    copies = len(sharding.ranks) // sharding.optimizer_shards
    for layout in lay_out(sizes, 400, sharding.optimizer_shards):
        for span in layout.spans:
            found = []
            for rank in sharding.ranks:
                owned = sharding.optimizer_shard(layout.numel, rank)
                in_owned, in_span = overlap(owned, span)
                assert list(owned[in_owned]) == list(span[in_span])
                found += span[in_span]
            assert sorted(found) == sorted(list(span) * copies)


@seeded
@given(shardings(), st.integers(1, 3))
def test_groups_tile_their_ranges_in_rank_order(sharding, multiple):
    numel = ALIGNMENT * sharding.optimizer_shards * multiple
    for rank in sharding.ranks:
        gathered = [
            i for peer in sharding.unshard_ranks(rank) for i in sharding.param_shard(numel, peer)
        ]
        updated = [
            i
            for peer in sharding.replica_ranks(rank)
            for i in sharding.optimizer_shard(numel, peer)
        ]
        assert gathered == list(range(numel))
        assert updated == list(sharding.param_shard(numel, rank))


@seeded
@given(*[st.lists(st.integers(0, 20), min_size=2, max_size=2).map(lambda e: range(*sorted(e)))] * 2)
def test_runs_place_each_element_in_the_unsent_range_or_around_it(span, unsent):
    homes = {True: list(unsent), False: [index for index in range(20) if index not in unsent]}
    found = []
    for run in cut_around(span, unsent):
        elements = list(span[run.elements])
        assert elements and homes[run.is_unsent][run.start :][: len(elements)] == elements
        found += elements
    assert found == list(span)
