import numpy as np
import pytest
from numpy.testing import assert_allclose

from purejaxrl.envs import Box

FLOAT32_MAX = np.finfo(np.float32).max


@pytest.mark.parametrize(
    ("low", "high", "scaled", "clipped"),
    [
        (0, 4, [[0, 2], [3, 8]], [[0, 2], [3, 4]]),
        (1, 1, [[1, 1], [1, 1]], [[1, 1], [1, 1]]),
        (0, np.inf, [[-1, 0], [0.5, 3]], [[0, 0], [0.5, 3]]),
        (10, np.inf, [[9, 10], [10.5, 13]], [[10, 10], [10.5, 13]]),
        (-FLOAT32_MAX, -5, [[-6, -5], [-4.5, -2]], [[-6, -5], [-5, -5]]),
        (-FLOAT32_MAX, FLOAT32_MAX, [[-1, 0], [0.5, 3]], [[-1, 0], [0.5, 3]]),
    ],
)
def test_box_scales_bounded_components_and_clips_all(low, high, scaled, clipped):
    box = Box(np.full(4, low, np.float32), np.full(4, high, np.float32), (2, 2))
    action = box.scale(np.float32([-1, 0, 0.5, 3]))
    assert_allclose(action, scaled)
    assert_allclose(box.clip_action(action), clipped)
