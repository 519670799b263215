"""What every command shares: errors become a message and an exit status."""

import gc
import sys
from collections.abc import Callable
from io import TextIOWrapper
from typing import NoReturn

from jobs.errors import JobError


class _NoPandas:
    """Where pandas is installed, Arrow imports it for nothing, which takes a fifth of a small run."""

    def find_spec(self, name: str, path: object, target: object = None) -> None:
        if name == "pandas":
            raise ModuleNotFoundError(name=name)


def execute(main: Callable[[list[str]], int], arguments: list[str] | None = None) -> NoReturn:
    if isinstance(sys.stdout, TextIOWrapper):
        # A login node's locale may be ASCII.
        sys.stdout.reconfigure(errors="backslashreplace")
    sys.meta_path.insert(0, _NoPandas())
    try:
        sys.exit(main(sys.argv[1:] if arguments is None else arguments))
    except JobError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(error.exit_status)
    except OSError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(1)
    except KeyboardInterrupt:
        sys.exit(1)
    finally:
        # Python's last collections would walk every object of every library, just before the process ends.
        gc.freeze()
