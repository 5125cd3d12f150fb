import pytest

from tests.project import typed_program


async def test_the_program_that_is_type_checked_also_runs():
    assert await typed_program.main() == pytest.approx(5)
