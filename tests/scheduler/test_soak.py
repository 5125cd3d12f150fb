from tests.helpers import run_program


def test_a_short_soak():
    # In a process of its own, so that its counts of threads and memory are of nothing else.
    program = "import asyncio, tests.soak; print(sum(asyncio.run(tests.soak.soak(1_600))[0].values()))"
    assert run_program(program) == "1600"
