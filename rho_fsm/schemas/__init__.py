"""Tools' JSON schemas: what providers demand of them, and how arguments are read against them."""
