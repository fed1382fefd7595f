"""Typed notes."""

import pickle

from resolvent.fixedpoint.notes import Note, NoteKind, get_caution_texts, get_note_texts, select_notes

NOTES = [
    Note(NoteKind.WEIGHT, "first"),
    Note(NoteKind.MARGIN, "Weight: a text that resembles another kind"),
    Note(NoteKind.CENTER_OF_ROTATION, "last", is_caution=True),
]


def test_notes_are_selected_by_kind_and_not_by_text():
    assert select_notes(NOTES, NoteKind.WEIGHT) == NOTES[:1]
    assert select_notes(pickle.loads(pickle.dumps(NOTES)), NoteKind.CENTER_OF_ROTATION, NoteKind.MARGIN) == NOTES[1:]


def test_texts_list_the_cautions_first():
    assert get_caution_texts(NOTES) == ("last",)
    assert get_note_texts(NOTES) == ("last", "first", NOTES[1].text)
