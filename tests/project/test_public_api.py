import pytest

from tools import api_reference


@pytest.fixture(autouse=True)
def extras():
    pytest.importorskip("distributed")


def test_public_names_and_signatures_are_those_in_the_reference():
    """If this fails for a change that breaks no caller, run `make api`."""
    assert api_reference.render().splitlines() == api_reference.PAGE.read_text().splitlines()


def test_every_public_function_and_class_says_what_it_is():
    exported = [(name, getattr(module, name)) for module in api_reference.public_modules() for name in module.__all__]
    assert [name for name, value in exported if callable(value) and not api_reference.summary_of(value)] == []
