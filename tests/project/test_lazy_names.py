"""Names that load on first use. Each test starts an interpreter, since this one has loaded them all."""

from tests.helpers import run_program


def test_they_are_listed_before_they_are_loaded():
    program = """
        import sys, aiograd as ag
        print({"nn", "save", "serialization", "tensor"} <= {*dir(ag)}, {"Function", "graph"} <= {*dir(ag.autograd)})
        print("TYPE_CHECKING" in dir(ag), {"aiograd.nn", "aiograd.autograd.function"} & {*sys.modules})
    """
    assert run_program(program).splitlines() == ["True True", "False set()"]


def test_what_few_programs_need_is_not_loaded_by_a_backward_pass():
    program = """
        import asyncio, sys, aiograd as ag
        asyncio.run(ag.ones(2, requires_grad=True).sum().backward_async())
        rare = {"anyio", "aiograd._transforms", "aiograd.autograd.forward_ad", "aiograd._graph.snapshot"}
        print(rare & {*sys.modules})
    """
    assert run_program(program) == "set()"


def test_each_loads_as_what_it_names():
    program = """
        import aiograd as ag, aiograd.autograd.gradcheck
        for package in (ag.autograd, ag):
            for name in {*dir(package)} - {"distributed"}:  # which needs an extra
                getattr(package, name)
        print(ag.save is ag.serialization.save, callable(ag.autograd.gradcheck), hasattr(ag.autograd, "absent"))
    """
    assert run_program(program) == "True True False"
