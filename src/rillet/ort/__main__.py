"""`python -m rillet.ort`: runs a program as `python` would, with rillet in onnxruntime's place."""

import runpy
import sys
from pathlib import Path

from rillet.ort.installing import install


def main(arguments: list[str]) -> None:
    install()
    match arguments:
        case ["-m", module, *rest]:
            sys.argv[1:] = rest
            runpy.run_module(module, run_name="__main__", alter_sys=True)
        case [script, *_] if Path(script).exists():
            sys.argv[:] = arguments
            if not sys.flags.safe_path:
                sys.path[0] = str(Path(script).resolve().parent)
            runpy.run_path(script, run_name="__main__")
        case [script, *_] if not script.startswith("-"):
            sys.exit(f'cannot run "{script}": there is no such file.')
        case _:
            sys.exit("usage: python -m rillet.ort (SCRIPT | -m MODULE) [ARGUMENT ...]")


if __name__ == "__main__":
    main(sys.argv[1:])
