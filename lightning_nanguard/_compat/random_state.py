"""The global generators of Python and NumPy, read as cheaply as possible.

Exporting their states costs more than all the rest of a small step's check, and most steps draw from neither. So the
raw bytes of each generator are compared first, and an unchanged one gives the state that it gave before.
"""

import ctypes
import random
import sys
from typing import Any

_Twister = ctypes.c_char * (4 * (624 + 1))  # the Mersenne Twister's key and position
_PYTHON: Any = random._inst
_PYTHON_BYTES = (
    _Twister.from_address(id(_PYTHON) + object.__basicsize__) if sys.implementation.name == "cpython" else None
)


class GlobalGenerators:
    def __init__(self) -> None:
        self._python: tuple[Any, Any] = (None, None)
        self._numpy: tuple[Any, Any] = (None, None)
        self._numpy_generator: Any = None
        self._numpy_bytes: Any = None

    def python_state(self) -> tuple[Any, ...]:
        raw = _PYTHON_BYTES and (_PYTHON_BYTES.raw, _PYTHON.gauss_next)
        if raw is None or raw != self._python[0]:
            self._python = (raw, random.getstate())
        return self._python[1]

    def numpy_state(self) -> Any:
        module = sys.modules.get("numpy.random")
        if module is None:
            return None
        generator = module.mtrand._rand._bit_generator
        if generator is not self._numpy_generator:
            is_twister = type(generator) is module.MT19937
            self._numpy_generator = generator  # keeps the bytes alive
            self._numpy_bytes = _Twister.from_address(generator.ctypes.state_address) if is_twister else None
        raw = self._numpy_bytes and self._numpy_bytes.raw
        if raw is None or raw != self._numpy[0] or self._numpy[1]["has_gauss"]:  # a spare normal needs no draw
            self._numpy = (raw, module.get_state(legacy=False))
        return self._numpy[1]
