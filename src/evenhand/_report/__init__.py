"""Presentation of a `ResultDocument` as text, HTML, figures and files.

Each feature has one module, which builds its findings and tables (`blocks`) from a `view.View`.
`outline` selects and orders them by analysis kind, and `terminal`, `html` and `figures` render
them. This file imports nothing, because the command line imports `words` at start-up.
"""
