import numpy as np
import pytest

from blockpredict.tasks.segment.ranges import Ranges, Scratch


@pytest.mark.parametrize("memory", [4000, 10**9])
@pytest.mark.parametrize("kind", ["i8", "u8"])
def test_rows_come_back_sorted_in_bounded_batches(tmp_path, memory, kind):
    rng, limits = np.random.default_rng(0), np.iinfo(kind)
    rows = np.zeros(3000, [("key", kind), ("order", "i8")])
    keys = rng.integers(limits.min, limits.max, 1500, kind)
    keys[:3] = limits.min, limits.max, limits.max - 1
    rows["key"], rows["order"] = rng.choice(keys, len(rows)), np.arange(len(rows))
    rows["key"][::7], rows["key"][1::9] = keys[1], keys[5]
    ranges = Ranges(rows.dtype, "key", Scratch(memory, tmp_path))
    for part in np.array_split(rows, 70):
        ranges.add(part)

    batches = list(ranges)

    np.testing.assert_array_equal(np.concatenate(batches), np.sort(rows, order=["key", "order"]))
    assert sum(len(set(batch["key"])) for batch in batches) == len(set(rows["key"]))
    assert all(batch.nbytes <= memory / 8 or len(set(batch["key"])) == 1 for batch in batches)
    assert list(tmp_path.iterdir()) == []
