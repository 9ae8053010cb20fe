"""Reading recorded traces, for everything that checks or draws them."""
