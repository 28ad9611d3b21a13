"""Quick, seeded forms of benchmarks/validation.py."""

import numpy as np
import pytest
from helpers import few_samples
from validation import TOYS, NarrowDefault, calibrate, errors, flag_rates, p_value

pytestmark = few_samples


@pytest.mark.parametrize("toy", TOYS)
def test_ranks_are_uniform_and_wrong_analyses_are_rejected(toy):
    found, gaps = calibrate(toy, worlds=900 if toy is TOYS[0] else 400, num_samples=128, num_draws=100, smooth=False)
    assert p_value(found.pop("right"), gaps) > 0.01
    assert all(p_value(ranks, gaps) < 0.01 for ranks in found.values())


def test_the_error_falls_as_the_root_of_the_samples():
    few, many = (np.sqrt((errors(TOYS[0], size, 0)["error"] ** 2).mean()) for size in (200, 20_000))
    assert 6 < few / many < 16


def test_the_flags_meet_their_error_rates():
    sound, wrong = flag_rates([TOYS[0], NarrowDefault], (8, 32, 256, 4096), range(3))
    assert len(sound) > 100 and len(wrong) > 50
    assert sound.mean() <= 0.02 and wrong.mean() >= 0.98
