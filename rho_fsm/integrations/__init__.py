"""Thin modules over other libraries. Each needs its extra, and loads only when imported."""
