"""A toy method: the mutex watershed, with each voxel as a fragment."""

import numpy as np

from blockpredict.config import SegmentConfig
from blockpredict.config.fields import Shape
from blockpredict.tasks.segment.fragments import Fragments
from blockpredict.tasks.segment.method import Method


class MutexSettings(SegmentConfig):
    """Channels 0 to 2 join a voxel to the one before it. Channel 3 parts it from a far one."""

    far: Shape = (1, 2, 2)


class Mutex(Method):
    """Takes edges by falling weight. One that repels forbids all later joins of its two sides."""

    Settings = MutexSettings

    def check(self, sample):
        sample.check_channels(4, "four affinities")

    @property
    def context(self):
        return self.settings.far

    def label_block(self, given):
        shape, corner = self.plan.shape, np.array(given.read.begin)[:, None]
        voxels = np.indices(given.block.shape).reshape(3, -1) + np.array(given.block.begin)[:, None]
        edges = []
        for channel, offset in enumerate([*np.eye(3, dtype=int), self.settings.far]):
            ends = voxels + np.array(offset)[:, None]
            exists = (ends < np.array(shape)[:, None]).all(0)
            weights = given.as_uint8(channel)[*(ends[:, exists] - corner)]
            u, v = (np.ravel_multi_index(each[:, exists], shape) for each in (voxels, ends))
            edges.append(np.stack([-weights.astype(int), np.full_like(u, channel), u, v], 1))
        labels = np.arange(1, given.block.size + 1).reshape(given.block.shape)
        fragments = Fragments.of(labels, given.block.size, given.block, shape)
        fragments.tables["edges"] = np.concatenate(edges)
        return fragments

    def merge(self, fragments):
        blocks = [tables for _, tables in fragments.of_each_block()]
        voxels = np.concatenate([tables["measures"]["first"] for tables in blocks])
        groups, repelling = np.arange(len(voxels)), np.zeros((0, 2), int)
        for _, channel, u, v in sorted(np.concatenate([t["edges"] for t in blocks]).tolist()):
            if channel == 3:
                repelling = np.vstack([repelling, [u, v]])
            elif (pair := sorted(groups[[u, v]])) not in np.sort(groups[repelling]).tolist():
                groups[groups == pair[1]] = pair[0]
        return fragments.objects(
            (), self.settings.min_size, lambda _, tables, __: groups[tables["measures"]["first"]]
        )
