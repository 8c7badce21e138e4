"""Progress bars, on standard error and only on a terminal."""

import sys
from collections.abc import Iterable, Iterator


def show_progress[Item](items: Iterable[Item], label: str, total: int | None) -> Iterator[Item]:
    """Yield `items` while drawing a progress bar. `total` is None if it is unknown."""
    if not sys.stderr.isatty():
        yield from items
        return
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    console = Console(stderr=True)
    with Progress(*columns, console=console, redirect_stdout=sys.stdout.isatty()) as bar:
        yield from bar.track(items, total, description=label)
