import pytest

import aiograd as ag


def test_the_limit_holds_for_its_block():
    threadpoolctl = pytest.importorskip("threadpoolctl")

    def counts():
        return [each["num_threads"] for each in threadpoolctl.threadpool_info() if each["user_api"] == "blas"]

    before = counts()
    with ag.blas_threads(1):
        assert set(counts()) == {1}
    assert counts() == before


@pytest.mark.parametrize("limit", [0, 1.0, True, None])
def test_a_bad_limit_is_refused(limit):
    with pytest.raises(ValueError, match=f"at least 1, got {limit}"):
        ag.blas_threads(limit)
