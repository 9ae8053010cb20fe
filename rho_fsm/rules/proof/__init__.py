"""Proofs of claims about rules. `prove.prove` is the way in, and only `values` needs z3."""
