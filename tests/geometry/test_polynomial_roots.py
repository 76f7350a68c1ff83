import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from numpy.polynomial import polynomial

from pose_kernels.geometry.distortion import compute_fold_radius_squared
from pose_kernels.geometry.polynomial_roots import find_first_positive_root


def find_root(coefficients):
    return find_first_positive_root(torch.tensor(coefficients, dtype=torch.float64)).item()


def find_root_with_numpy(coefficients):
    """Solve in 1/s, where the polynomial is monic."""
    inverses = np.roots(coefficients)
    positive = inverses.real[(inverses.imag == 0) & (inverses.real > 0)]
    return 1 / positive.max() if len(positive) else math.inf


def make_polynomial(*roots):
    coefficients = polynomial.polyfromroots(roots).real
    return coefficients / coefficients[0]


@given(st.integers(0, 2**31), st.sampled_from([4, 5, 8]))
def test_fold_radius_matches_numpy_roots(seed, coefficient_count):
    rng = np.random.default_rng(seed)
    shape = (20, coefficient_count)
    distortions = (
        rng.normal(size=shape) * 10 ** rng.uniform(-4, 2, shape) * (rng.random(shape) > 0.3)
    )
    expected = []
    for k1, k2, _, _, k3, k4, k5, k6 in np.pad(distortions, ((0, 0), (0, 8 - coefficient_count))):
        # The quotient rule on r·g, in powers of r.
        numerator = polynomial.Polynomial([0, 1, 0, k1, 0, k2, 0, k3])
        denominator = polynomial.Polynomial([1, 0, k4, 0, k5, 0, k6])
        slope = numerator.deriv() * denominator - numerator * denominator.deriv()
        expected.append(min(find_root_with_numpy(p.coef[::2]) for p in (slope, denominator)))
    np.testing.assert_allclose(
        compute_fold_radius_squared(torch.from_numpy(distortions)), expected, rtol=1e-9
    )


@given(st.floats(1e-3, 1e3), st.sampled_from([1e-2, 1e-4, 1e-6]))
def test_close_real_roots_are_found_and_a_complex_pair_is_not(root, separation):
    others = (-0.5 * root, 7 * root, (1 + 2j) * root, (1 - 2j) * root)
    crossing = make_polynomial(root, root * (1 + separation), *others)
    assert find_root(crossing) == pytest.approx(root, rel=1e-13 / separation)
    complex_pair = make_polynomial(
        root * (1 + separation * 1j), root * (1 - separation * 1j), *others
    )
    assert find_root(complex_pair) == pytest.approx(7 * root, rel=1e-11)


def test_a_root_on_a_section_boundary_is_found():
    roots = 2 ** torch.arange(-20, 20, 1 / 64, dtype=torch.float64)
    coefficients = torch.from_numpy(make_polynomial(1, 3, -0.7)) / roots[:, None] ** torch.arange(4)
    torch.testing.assert_close(find_first_positive_root(coefficients), roots, rtol=1e-12, atol=0)


@pytest.mark.parametrize(
    ("coefficients", "expected"),
    [
        ([1, 0, 0, 0], math.inf),
        ([1, 3, 3, 1], math.inf),
        ([1, -1, 0, 0, 0, 0, 0], 1),
        ([1, 0, 0, 0, 0, 0, -64], 0.5),
        ([1, -1e-18, 0, 0], 1e18),
        ([1, -1e18, 0, 0], 1e-18),
        ([1, 1, 1, -1e-15], 1e15),
    ],
)
def test_zero_and_extreme_coefficients(coefficients, expected):
    assert find_root(coefficients) == pytest.approx(expected, rel=1e-12, abs=0)


def test_triple_root_is_accurate_to_its_conditioning():
    assert find_root([1, -3, 3, -1]) == pytest.approx(1, rel=2e-5)


def test_non_finite_lens_coefficients_count_as_zero():
    distortion = torch.tensor([-1 / 3, math.nan, 0, 0, math.inf])
    assert compute_fold_radius_squared(distortion).item() == pytest.approx(1)
