"""What real CuPy offers, read from `listing.txt`."""

from collections import defaultdict
from itertools import takewhile
from pathlib import Path

_entries = defaultdict(dict)
for _line in Path(__file__).with_suffix(".txt").read_text().splitlines()[1:]:
    _kind, _name, *_words = _line.split()
    _entries[_kind][_name] = _words

FLAGS = _entries["flags"]["ndarray"]
KEYWORDS = _entries["keywords"]
METHODS = _entries["method"]
FUNCTIONS = _entries["function"]
UFUNCS = _entries["ufunc"]


def check_call(name, parameters, args, kwargs):
    positional = list(takewhile(lambda each: each[0] != "*", parameters))
    takes_any_number = any(each[0] == "*" and each[1:2].isalpha() for each in parameters)
    if len(args) > len(positional) and not takes_any_number:
        raise TypeError(f"CuPy's {name} takes {len(positional)} arguments by position, not {len(args)}")
    unknown = kwargs.keys() - set(parameters)
    if unknown and not any(each.startswith("**") for each in parameters):
        raise TypeError(f"CuPy's {name} has no keyword {sorted(unknown)}")
