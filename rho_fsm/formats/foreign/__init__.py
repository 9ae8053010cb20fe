"""Reads other programs' messages.

Each module knows one maker's form. Its `read` turns one saved item into `Part`s, and yields a
`LeftOut` for whatever it passes over. `conversation` chooses the reader, and pairs results with
calls. To teach the project a new form, add a module and a case in `conversation._reader_of`.
"""
