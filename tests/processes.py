"""Second processes for tests, forked, since a new one would spend most of its time on imports."""

import multiprocessing
import warnings


def forked(work):
    process = multiprocessing.get_context("fork").Process(target=work)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "This process .* is multi-threaded")
        process.start()
    return process
