"""The prover of values. It turns rules and their functions into formulas for z3."""
