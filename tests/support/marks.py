import pytest

FRAMEWORKS = pytest.mark.xdist_group("frameworks")
"""For tests whose ranks use Lightning, Transformers or Accelerate, so that only one worker has to import them."""


def long_but(cases, *quick):
    """Return the cases as parameters. All but the quick ones are left to `scripts/test --release`."""
    assert set(quick) <= set(cases)
    return [pytest.param(case, marks=() if case in quick else pytest.mark.long) for case in cases]
