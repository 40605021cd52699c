"""A Numba pipeline for functions that only compiled code calls.

Numba optimises each function together with all that it calls, and makes machine code of the lot. So a function that
lies five calls deep is compiled six times, and only the last copy ever runs. This pipeline leaves both steps to the
outermost caller.
"""

from typing import Any

from llvmlite.binding import Linkage
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler


class _LinkedLibrary(JITCodeLibrary):
    def _optimize_final_module(self) -> None:
        """Keep the code as it is for callers to link, and tell LLVM to emit none of it here."""
        self._shared_module = self._final_module.clone()
        for shared, own in zip(self._shared_module.functions, self._final_module.functions, strict=True):
            if not own.is_declaration:
                shared.linkage = Linkage.linkonce_odr if own.linkage == Linkage.external else own.linkage
                own.linkage = Linkage.available_externally


class LinkOnly(Compiler):
    """Types and lowers a function. Python cannot call the result."""

    def __init__(self, typing: Any, target: Any, _library: None, *others: Any) -> None:
        super().__init__(typing, target, _LinkedLibrary(target.codegen(), "linked"), *others)
