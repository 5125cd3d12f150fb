"""Runs tests that were written for the host on a GPU."""

import functools

import aiograd

_FACTORIES = {
    *(
        "arange",
        "as_tensor",
        "empty",
        "eye",
        "full",
        "linspace",
        "ones",
        "rand",
        "randint",
        "randn",
        "randperm",
        "tensor",
        "zeros",
    )
}


class PlacingOn:
    """aiograd, except that new tensors are on one device unless the call names another."""

    def __init__(self, device):
        self._device = device

    def from_numpy(self, array):
        return aiograd.from_numpy(array).to(self._device)

    def __getattr__(self, name):
        member = getattr(aiograd, name)
        return functools.partial(member, device=self._device) if name in _FACTORIES else member
