import pytest

from tests.helpers import python


@pytest.mark.subprocess
def test_a_type_checker_knows_what_comes_back():
    printed = python("-m", "mypy", "tests/programs/revealed_types.py")
    assert "Success: no issues found in 1 source file" in printed
