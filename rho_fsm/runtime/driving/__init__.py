"""What both drivers use: the adapters, the code that carries out effects, and run results."""
