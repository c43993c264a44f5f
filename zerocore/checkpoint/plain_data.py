"""The classes that only hold data, so that a load may rebuild them without trust."""

import argparse
import collections
import datetime
import decimal
import fractions
import pathlib
import pickle
import time
import types
import uuid
import zoneinfo
from typing import Any

import numpy as np

_PATHS = (pathlib.PosixPath, pathlib.PurePosixPath, pathlib.PureWindowsPath)
_STANDARD: list[Any] = [
    *(bool, bytes, dict, float, frozenset, int, list, range, slice, str, tuple),
    *(datetime.date, datetime.datetime, datetime.time, datetime.timedelta, datetime.timezone),
    *(collections.defaultdict, collections.deque, argparse.Namespace, types.SimpleNamespace),
    *(decimal.Decimal, fractions.Fraction, time.struct_time, uuid.UUID, zoneinfo.ZoneInfo),
    *(
        (path, f"{module}.{path.__name__}")
        for path in _PATHS
        for module in ("pathlib", "pathlib._local")
    ),
]

_NUMBER_CODES = "?" + np.typecodes["AllInteger"] + np.typecodes["AllFloat"]
_NUMPY_BUILDERS: list[Any] = [np.float64().__reduce__()[0], np.empty(0).__reduce__()[0]]
_NUMPY: list[Any] = [
    np.dtype,
    np.ndarray,
    *{type(np.dtype(code)) for code in _NUMBER_CODES},
    *(
        (builder, f"numpy.{core}.multiarray.{builder.__name__}")
        for builder in _NUMPY_BUILDERS
        for core in ("core", "_core")  # numpy 1 and 2.
    ),
]

#: Beside those that torch's `weights_only` knows.
PLAIN_DATA = _STANDARD + _NUMPY


class _Pickler(pickle.Pickler):
    """`weights_only` calls constructors, but adds items only to plain lists and dicts."""

    def reducer_override(self, value: Any) -> Any:
        if type(value) is collections.deque:
            return collections.deque, (list(value), value.maxlen)
        if type(value) is collections.defaultdict:
            return collections.defaultdict, (value.default_factory, dict(value))
        if type(value) is zoneinfo.ZoneInfo and value.key:
            return zoneinfo.ZoneInfo, (value.key,)
        return NotImplemented


#: For `torch.save`.
PICKLE_MODULE: Any = types.SimpleNamespace(__name__="pickle", Pickler=_Pickler)
