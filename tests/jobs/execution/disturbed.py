"""Makes one of a job's tasks misbehave."""

import os
import time
from pathlib import Path


def sleep_until_exists(path):
    while not path.exists():
        time.sleep(0.1)


class Disturbed:
    """Stands for a task's reader or writer. The first process that calls it notes its id, and calls `disturb`."""

    def __init__(self, original, flag, disturb):
        self.original, self.flag, self.disturb = original, flag, disturb

    def __call__(self, *arguments):
        try:
            with Path(self.flag).open("x") as file:
                file.write(str(os.getpid()))
        except FileExistsError:
            pass
        else:
            self.disturb()
        return self.original(*arguments)
