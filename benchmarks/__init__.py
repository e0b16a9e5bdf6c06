"""Measurements of speed, memory and map quality. docs/performance.md and docs/method.md quote them."""
