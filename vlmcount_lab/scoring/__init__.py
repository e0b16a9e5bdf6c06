"""Pure functions from answers and maps to numbers."""
