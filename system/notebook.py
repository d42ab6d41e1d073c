"""A run inside another program, such as a notebook, which must outlive it: an error is raised, and nothing exits."""

import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

import torch.distributed as dist

from errors import UserError
from system import failures
from system.peers import Peers


class _Guest(Peers):
    """The only rank of a run inside another program. It starts no threads, and leaves the signals to that program."""

    owns_process = False

    def watch_over_the_process(self) -> None:
        self.threads = []

    def interrupt(self, *_: object) -> None:
        """The first Ctrl-C saves after this step. A second, or one before training, breaks off at once."""
        if self.stop.is_set() or not self.has_work_to_save:
            raise KeyboardInterrupt
        self.stop.set()


@contextmanager
def lone_rank() -> Iterator[Peers]:
    peers = _Guest(rank=0, local_rank=0, size=1, timeout=60)
    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():  # no other may set a handler
            stack.callback(signal.signal, signal.SIGINT, signal.signal(signal.SIGINT, peers.interrupt))
        try:
            yield peers
        except Exception as error:
            with suppress(OSError):
                peers.on_failure()
            if isinstance(error, UserError) or not (message := failures.explain(error)):
                raise
            raise UserError(message) from error
        finally:
            if dist.is_initialized():
                dist.destroy_process_group()
