"""Python imports this in every process that the tests start.

Searching torch's and transformers' objects for garbage is about a quarter of a short process's life. The test of
the installed command has a PYTHONPATH of its own, and so an ordinary start and exit.
"""

import atexit
import gc
import os
import sys

gc.set_threshold(100_000)
# Triton, which comes with a CUDA build of torch, reports as leaks what the last search does not free. A fork of
# warm.py's server has frozen objects.
atexit.register(lambda: gc.unfreeze() if "triton" in sys.modules else gc.freeze())

# None makes a package look absent. transformers would otherwise spend time importing some of these.
sys.modules |= dict.fromkeys(os.environ.get("HIDDEN_PACKAGES", "").split())
