"""People's own files of questions."""
