import pytest

from mcbn_jax._checks.errors import require


def test_a_missing_extra_is_named():
    with pytest.raises(ImportError, match=r"pip install '\.\[plot\]'"):
        require("no_such_package.pyplot", "plot")
