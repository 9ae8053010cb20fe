"""A support desk that refunds and replaces orders. README.md shows how to run it."""

from .agent import CLAIMS, RULES, Resolution, make_agent
from .shop import Shop

__all__ = ["CLAIMS", "RULES", "Resolution", "Shop", "make_agent"]
