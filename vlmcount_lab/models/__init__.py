"""Loading, and one file per model family. Nothing outside this package names a family."""
