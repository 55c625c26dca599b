"""How values are judged: at once, or when a compiled program runs."""
