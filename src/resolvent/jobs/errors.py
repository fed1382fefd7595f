"""Classification of exceptions into errors that the user can correct and bugs."""

import linecache
import re
import traceback


def is_out_of_memory(error: BaseException) -> bool:
    """Return whether an allocation failed. PyTorch reports this as a RuntimeError."""
    if isinstance(error, RuntimeError):
        return re.search("allocate memory|out of memory", str(error)) is not None
    return isinstance(error, MemoryError)


def is_input_error(error: BaseException) -> bool:
    """Return whether `error` reports invalid input or a limit of the machine, as opposed to a bug.

    The exception type is not sufficient. Resolvent's argument checks raise ValueError and TypeError, but so do NumPy
    for mismatched shapes and Python for a wrong call. These types therefore count only if they originate in a `raise`
    statement in Resolvent. Code that passes user input to a library must re-raise that library's errors.
    """
    if isinstance(error, OSError | ModuleNotFoundError) or is_out_of_memory(error):
        return True
    return isinstance(error, ValueError | TypeError | ImportError) and _is_raised_by_resolvent(error)


def _is_raised_by_resolvent(error: BaseException) -> bool:
    frames = list(traceback.walk_tb(error.__traceback__))
    if not frames:
        return False
    frame, line_number = frames[-1]
    if not frame.f_globals.get("__name__", "").startswith("resolvent."):
        return False
    # Tracebacks from Dask workers have no bytecode, so the source is checked. A remote worker may have installed it
    # under another path; the module name then decides.
    source_line = linecache.getline(frame.f_code.co_filename, line_number).strip()
    return not source_line or source_line.startswith("raise ")


def describe_input_error(error: BaseException) -> str:
    """Return the message and the notes of an input error as one line."""
    if is_out_of_memory(error):
        return "this input needs more memory than the machine has"
    return " ".join(" ".join([str(error), *getattr(error, "__notes__", ())]).split())
