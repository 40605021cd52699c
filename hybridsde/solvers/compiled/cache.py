"""Whether Numba can keep compiled code on disk. Where it cannot, `cache=True` raises at import."""

import warnings

from numba import njit


def _has_cache_folder() -> bool:
    """Ask Numba for a cache folder: `NUMBA_CACHE_DIR`, the package's own, or one in the user's home."""
    try:
        njit(cache=True)(lambda: None)  # looks for the folder, and compiles nothing
    except RuntimeError:
        warnings.warn(
            "Neither the installation nor the home folder is writable, so the solvers are compiled anew in each "
            "process. Set NUMBA_CACHE_DIR to a writable folder to keep them.",
            RuntimeWarning,
            stacklevel=2,
        )
        return False
    return True


CACHEABLE = _has_cache_folder()
