from hypothesis import given
from hypothesis import strategies as st

from featurestore._plan.ranks import Layout

layouts = st.builds(
    lambda size, ranks, workers, equal, drop_last, bucket: Layout(
        size, ranks, workers, equal, drop_last, size if bucket else 1
    ),
    st.integers(1, 9),
    st.integers(1, 5),
    st.integers(1, 4),
    st.booleans(),
    st.booleans(),
    st.booleans(),
)


def listed(slots):
    return [slot for start, stop in slots for slot in range(start, stop)]


def batches_of(layout, slots, rank, done=0):
    """Take a batch from each worker in turn."""
    shares = [listed(left) for _, left in layout.split(slots, rank, done)]
    batches = []
    for number in range(done, layout.batches(slots, rank)):
        share = shares[number % layout.workers]
        batches.append(share[: layout.batch_size])
        del share[: layout.batch_size]
    assert not any(shares)
    return batches


@given(st.integers(0, 300), st.lists(st.tuples(layouts, st.floats(0, 1)), min_size=1, max_size=4))
def test_an_epoch_dealt_again_and_again_gives_each_slot_once(rows, stages):
    slots, left = ((0, rows),), set(range(rows))
    for layout, fraction in stages:
        ranks = [batches_of(layout, slots, rank) for rank in range(layout.ranks)]
        dealt = [slot for batches in ranks for batch in batches for slot in batch]
        assert len(dealt) == len(set(dealt))
        assert set(dealt) <= left
        most = layout.ranks * (layout.batch_size if layout.drop_last else 1)
        even = layout.equal or layout.drop_last
        assert len(left) - len(dealt) == (len(left) % most if even else 0)
        done = round(fraction * len(ranks[0]))
        for rank, batches in enumerate(ranks):
            assert len(ranks[0]) - len(batches) in ((0,) if even else (0, 1))
            assert all(batches)
            whole = batches if layout.drop_last else batches[:-1]
            assert all(len(batch) == layout.batch_size for batch in whole)
            assert batches_of(layout, slots, rank, done) == batches[done:]
            left -= {slot for batch in batches[:done] for slot in batch}
        slots = layout.unseen(slots, done)
        assert listed(slots) == sorted(left)
