"""An audit: a study of images that need no true counts, with each count ranked by how much it needs checking."""
