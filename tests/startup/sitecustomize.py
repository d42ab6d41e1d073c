"""Python imports this in every process that the tests start.

Searching torch's and transformers' objects for garbage is about a quarter of a short process's life. The test of
the installed command has a PYTHONPATH of its own, and so an ordinary start and exit.
"""

import atexit
import gc

gc.set_threshold(100_000)
atexit.register(gc.freeze)
