"""Typed notes, so that code selects a message by its kind and never by its wording.

`Result.notes` and `cautions` are tuples of plain strings. Notes are converted to text only when a result or a
checkpoint is built.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from enum import Enum, auto


class NoteKind(Enum):
    """The subject of a note."""

    PREPROCESSING = auto()
    MISSING_DATA = auto()
    CENTER_OF_ROTATION = auto()
    MARGIN = auto()
    NONNEGATIVITY = auto()
    WEIGHT = auto()
    DENOISER_STRENGTH = auto()
    INITIAL_POINT = auto()


@dataclass(frozen=True)
class Note:
    """A message for the user. A caution is one that is shown even if the user does not call `explain()`."""

    kind: NoteKind
    text: str
    is_caution: bool = False


def select_notes(notes: Iterable[Note], *kinds: NoteKind) -> list[Note]:
    """Return the notes that have one of `kinds`, in their original order."""
    return [note for note in notes if note.kind in kinds]


def get_caution_texts(notes: Iterable[Note]) -> tuple[str, ...]:
    """Return the texts of the cautions among `notes`."""
    return tuple(note.text for note in notes if note.is_caution)


def get_note_texts(notes: Sequence[Note]) -> tuple[str, ...]:
    """Return the texts of all `notes`, with the cautions first."""
    return (*get_caution_texts(notes), *(note.text for note in notes if not note.is_caution))
