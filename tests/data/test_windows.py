import numpy as np
import pytest

from narrowcast.data.windows import Windows, shuffled

TOKENS = np.arange(1000)


@pytest.mark.parametrize("count", [1, 2, 3, 16, 17, 1000])
def test_the_shuffle_is_a_permutation(count):
    assert sorted(shuffled(index, count, "key") for index in range(count)) == list(range(count))


def test_an_epoch_has_every_training_token_once_and_none_held_out():
    windows = Windows(TOKENS, held_out=99, sequence=10, seed=0)
    first, second = windows.training(0, 90), windows.training(90, 90)
    assert sorted(first[:, 1:].flat) == sorted(second[:, 1:].flat) == list(range(1, 901))
    assert not np.array_equal(first, second)
    assert np.concatenate(list(windows.validation(4)))[:, :-1].flatten().tolist() == list(range(901, 991))


def test_the_order_depends_on_the_seed_and_the_position_alone():
    whole = Windows(TOKENS, 99, 10, seed=0).training(0, 120)
    assert np.array_equal(Windows(TOKENS, 99, 10, seed=0).training(85, 10), whole[85:95])
    assert not np.array_equal(Windows(TOKENS, 99, 10, seed=1).training(0, 120), whole)
