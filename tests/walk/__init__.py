"""The random walk over the page: its moves, how it reads the screen, and what must hold."""
