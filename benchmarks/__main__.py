import argparse
import importlib
import pkgutil
from pathlib import Path

import benchmarks

# A module lists its suites in SUITES, by command-line name. It imports peer libraries only inside functions.
MODULES = [
    importlib.import_module(f"benchmarks.{module_info.name}")
    for module_info in pkgutil.iter_modules(benchmarks.__path__)
    if module_info.name != "__main__"
]
SUITES = {name: suite for module in MODULES for name, suite in getattr(module, "SUITES", {}).items()}

if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m benchmarks", description="Prints Markdown tables.")
    parser.add_argument("suites", nargs="+", choices=SUITES)
    parser.add_argument("--sizes", nargs="+", type=int, default=[256, 512, 1024, 2048])
    parser.add_argument("--forms", nargs="+", help="only these cases, such as tgv")
    parser.add_argument("--scenes", nargs="+", type=int, help="only the scenes of the tasks suite with these heights")
    parser.add_argument("--data", type=Path, help="the directory of public data sets, for the suites that need it")
    parser.add_argument("--device", default="cuda", help="the device of the gpu suite")
    arguments = parser.parse_args()
    for name in arguments.suites:
        SUITES[name](arguments)
