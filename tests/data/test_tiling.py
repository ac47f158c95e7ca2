import numpy as np

from hrvrl_fast.data.tiling import segment_by_patches


def test_patches_are_reassembled_and_each_context_is_centered_on_its_patch():
    photos = np.random.default_rng(0).integers(0, 256, (2, 200, 104, 3), np.uint8).repeat(2, 1).repeat(2, 2)

    def segment_patches(patches, contexts):
        np.testing.assert_array_equal(contexts[:, 64:192, 64:192], patches[:, ::2, ::2])
        return patches.transpose(0, 3, 1, 2)

    np.testing.assert_array_equal(segment_by_patches(photos, segment_patches), photos.transpose(0, 3, 1, 2))
