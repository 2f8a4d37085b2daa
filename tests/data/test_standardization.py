import numpy as np
import pytest

from burnjax.data.standardization import column_mean_and_std, mean_and_std


def test_an_array_is_measured_whole_or_by_column():
    values = np.array([[0, 7], [4, 7]], np.uint8)
    assert mean_and_std(values, by_column=True) == ((2, 7), (2, 1))
    assert mean_and_std(values) == pytest.approx((4.5, 8.25**0.5))


def test_an_array_of_several_chunks_is_measured_as_one():
    values = np.repeat(np.uint8([0, 200]), 2**21 + 1)
    assert mean_and_std(values) == (100, 100)


@pytest.mark.parametrize(
    ("numbers", "expected"),
    [([1, np.nan, 5], (3, 2)), ([np.nan], (0, 1)), ([0.1] * 3, (0.1, 1)), ([-50] * 2, (-50, 50))],
)
def test_a_column_leaves_out_blanks_and_scales_a_constant_by_its_size(numbers, expected):
    assert column_mean_and_std(np.array(numbers, float)) == pytest.approx(expected)
