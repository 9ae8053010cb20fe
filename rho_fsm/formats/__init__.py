"""Values to bytes and back.

`pi.py` keeps the fields that it does not know. cattrs reads events and the core's values, and
coerces nothing. msgspec reads wire formats, and `json` what it refuses, such as lone surrogates.
"""
