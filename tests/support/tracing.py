"""Runs code under a trace function that raises, as a signal handler would."""

import sys


def raised_under(trace, call):
    """Return what `call` raises, or None."""

    # A trace function can raise where no signal could, and leave `sys.exc_info()` set for good.
    # In a generator, that state is the generator's own.
    def run():
        before, raised = sys.gettrace(), None
        try:
            sys.settrace(trace)
            call()
        except BaseException as error:
            raised = error
        finally:
            sys.settrace(before)
        yield raised

    return next(run())
