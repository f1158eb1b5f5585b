"""The progress bar of a long pass. Import it only when one is wanted."""

from typing import Any

from tqdm.auto import tqdm

QUIET_SECONDS = 1  # a shorter pass shows nothing


class PassBar(tqdm):
    monitor_interval = 0  # tqdm's monitor is a thread that would outlive the solve

    def __init__(self, *args: Any, **options: Any):
        super().__init__(*args, desc="pass", delay=QUIET_SECONDS, leave=False, **options)
