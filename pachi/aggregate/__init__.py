"""From tiles to images, slides and patients."""
