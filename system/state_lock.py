"""The lock that keeps a thread which saves in an emergency from reading a state that is half changed."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from errors import Stopped

POLL = 0.25  # seconds


class StateLock:
    """A lock on the training state. The main thread takes it for each change, and a saving thread for good."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.changer: int | None = None  # the thread that has it
        self.torn = self.for_good = False

    @property
    def is_mine(self) -> bool:
        return self.changer == threading.get_ident()

    @contextmanager
    def holding(self) -> Iterator[None]:
        """No emergency save begins inside this block. Blocks may be nested."""
        if self.is_mine:
            yield
            return
        self.begin_change()
        try:
            yield
        finally:
            self.end_change()

    @contextmanager
    def changing(self) -> Iterator[None]:
        """Hold the lock for a change. A failure in the block leaves the state half changed, so no save may follow."""
        with self.holding():
            try:
                yield
            except Stopped:
                raise
            except Exception:
                self.give_up()
                raise

    @contextmanager
    def waiting(self) -> Iterator[None]:
        """Let go inside a change, around a wait for other PCs that may never end. The state must be whole here."""
        held = self.is_mine
        self.end_change()
        yield
        if held:
            self.begin_change()

    def begin_change(self) -> None:
        if not self.is_mine:
            self.lock.acquire()
            self.changer = threading.get_ident()

    def end_change(self) -> None:
        if self.is_mine and not self.for_good:
            self.changer = None
            self.lock.release()

    def give_up(self) -> None:
        """Note that this thread has failed. If it was in the middle of a change, that will never end."""
        self.torn |= self.is_mine

    def hold_for_good(self) -> bool:
        """Wait for the change under way. False if the state will never be whole again."""
        while not self.torn and not self.lock.acquire(timeout=POLL):
            pass
        if not self.torn:
            self.changer, self.for_good = threading.get_ident(), True
        return not self.torn
