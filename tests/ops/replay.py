"""An interpreter that records what a call computes while hiding all values from it, and replays that on others."""

import operator

import numpy as np

import aiograd
from aiograd._graph.base import TensorBase, wrap
from aiograd._values.interpreters import Interpreter, Write
from tests.ops.trial import flatten

_ABOUT_LAYOUT = {"dtype", "flags", "itemsize", "nbytes", "ndim", "shape", "size", "strides", "__array_interface__"}
_BLIND_FUNCTIONS = {np.empty_like, np.may_share_memory, np.ndim, np.ones_like, np.shape, np.zeros_like}


class LookedAtValues(AssertionError):
    pass


class ShapeDependsOnValues(Exception):
    pass


def _refuse(self, *args, **kwargs):
    raise LookedAtValues("only a kernel may look at values")


class Sealed(np.ndarray):
    """An array that tells only its layout."""

    __array_ufunc__ = __getitem__ = __iter__ = __bool__ = __int__ = __float__ = __index__ = __contains__ = _refuse

    def __getattribute__(self, name):
        if name not in _ABOUT_LAYOUT and name not in ("unsealed", "__class__", "__array_function__"):
            raise LookedAtValues(f"only a kernel may use an array's .{name}")
        return super().__getattribute__(name)

    def __array_function__(self, function, types, args, kwargs):
        if function not in _BLIND_FUNCTIONS and Sealed in map(type, flatten([args, *kwargs.values()])):
            _refuse(self)  # else it was only given as `like`
        return function(*map(unsealed, args), **kwargs)

    def __repr__(self):
        return f"Sealed{self.shape}"

    __str__ = __repr__


def sealed(value):
    if type(value) is not np.ndarray:
        return value
    stand_in = value.view(Sealed)
    stand_in.unsealed = value
    return stand_in


def unsealed(value):
    return value.unsealed if type(value) is Sealed else value


class Slot:
    """An array of the recording. One that no step makes is a constant."""

    def __init__(self, array):
        self.array, self.constant = array, array.copy()


class Recording(Interpreter):
    """Its `steps` are functions of a dict that has an array for each slot so far."""

    follows_passes = True

    def __init__(self):
        self.steps, self.has_read, self._slots = [], False, {}

    def slot_of(self, array):
        array = unsealed(array)
        if id(array) not in self._slots:
            self._slots[id(array)] = Slot(array)
        return self._slots[id(array)]

    def _noted(self, value):
        """A function of the replay's arrays that gives what stands for this argument."""
        if isinstance(value, TensorBase):
            slot, device = self.slot_of(value._data), value._device
            return lambda arrays: wrap(arrays[slot], device)
        if type(value) is Sealed:
            return operator.itemgetter(self.slot_of(value))
        if type(value) in (tuple, list):
            parts = list(map(self._noted, value))
            return lambda arrays: type(value)(part(arrays) for part in parts)
        return lambda arrays: value

    def _add_step(self, made, make):
        slots = list(map(self.slot_of, made))

        def step(arrays):
            for slot, array in zip(slots, make(arrays), strict=True):
                if array.shape != slot.array.shape:
                    raise ShapeDependsOnValues
                arrays[slot] = array

        self.steps.append(step)

    def operand(self, proceed, tensor):
        array, version = proceed(tensor)
        return unsealed(array), version

    def read(self, proceed, tensor):
        self.has_read = True
        return proceed(tensor)

    def op(self, proceed, call):
        args = self._noted(list(call.args))
        call.args = list(map(unsealed, call.args))  # a rule may pass on a by-product
        proceed(call)

        def make(arrays):
            again = type(call)(call.op, args(arrays), call.device)
            call.op._carry_out(again)
            return [*(output._data for output in again.outputs), *filter(_is_array, again.keeps)]

        self._add_step([*(output._data for output in call.outputs), *filter(_is_array, call.keeps)], make)
        for output in call.outputs:
            output._data = sealed(output._data)
        if call.node is not None:
            kept, first_keep = call.node._kept, call.op.layout(len(call.args)).first_output - len(call.keeps)
            kept[:] = [sealed(each) if at in call.memory or at >= first_keep else each for at, each in enumerate(kept)]

    def copied(self, source, stand_in):
        slot = self.slot_of(source._data)
        self._add_step([stand_in._data], lambda arrays: [arrays[slot].copy()])
        stand_in._data = sealed(stand_in._data)

    def write(self, proceed, write):
        targets, args = self._noted(list(write.targets)), self._noted(write.args)
        for target in write.targets:
            target._data = unsealed(target._data)
        proceed(write)
        for target in write.targets:
            target._data = sealed(target._data)
        if write.result is None:
            self.steps.append(lambda arrays: Write(write.op, targets(arrays), write.perform, *args(arrays)).carry_out())
        else:  # of ops, which have been recorded
            result = self._noted(write.result)
            self.steps.append(lambda arrays: targets(arrays)[0].copy_(result(arrays)))

    def draw(self, proceed, source, sample):
        drawn = proceed(source, sample)
        self._add_step([drawn], lambda arrays: [sample(aiograd.default_generator._started())])
        return drawn

    def replay(self, inputs, values, outputs):
        """The arrays that the tensors `outputs` would have, if the tensors `inputs` had had the arrays `values`."""
        arrays = _Arrays((self.slot_of(tensor._data), array) for tensor, array in zip(inputs, values, strict=True))
        for step in self.steps:
            step(arrays)
        return [arrays[self.slot_of(tensor._data)] for tensor in outputs]


def _is_array(value):
    return isinstance(value, np.ndarray)


class _Arrays(dict):
    def __missing__(self, slot):
        return self.setdefault(slot, slot.constant.copy())
