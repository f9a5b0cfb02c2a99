"""A progress bar that shows only where someone can see it, and only for work that takes a while."""

import contextlib
import sys
import threading
from collections.abc import Iterator

import tqdm

_DELAY_SECONDS = 2


class _Bar(tqdm.tqdm):
    """A bar without tqdm's thread or its lock, whose creation fixes the start method of `multiprocessing`."""

    monitor_interval = 0


_Bar.set_lock(threading.RLock())


class Progress:
    """Counts units of work, whether or not they are shown."""

    def __init__(self, bar: tqdm.tqdm) -> None:
        self.done, self._bar = 0, bar

    def advance(self, count: int) -> None:
        """Add `count` finished units of work."""
        self.done += count
        self._bar.update(count)

    def set_remaining(self, count: float, note: str = "") -> None:
        """Set how many units of work remain."""
        self._bar.total = self.done + int(count)
        self._bar.set_postfix_str(note, refresh=False)


@contextlib.contextmanager
def show_progress(title: str, unit: str) -> Iterator[Progress]:
    """Yield a `Progress`, which is shown only on a terminal or in a notebook."""
    is_terminal = getattr(sys.stderr, "isatty", lambda: False)()
    is_visible = is_terminal or ("ipykernel" in sys.modules and sys.stderr is not None)
    with _Bar(desc=title, unit=f" {unit}", disable=not is_visible, delay=_DELAY_SECONDS, leave=False) as bar:
        yield Progress(bar)
