"""Grids of cases: their design, resumable runs, tables and reports."""
