"""The result document: its rows, notes, schema and migrations."""
