"""Sizes that every stage agrees on."""

TILE_PX = 224
TILE_BYTES = 3 * TILE_PX**2
PLAUSIBLE_MPP = (0.02, 50.0)  # Of a pixel size that a user types.
PLAUSIBLE_FILE_MPP = (0.1, 50.0)  # Of a file's own: below that, its unit is nearly always wrong.
MAP_SIDE = 7  # Of the feature maps that heads take.
