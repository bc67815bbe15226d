"""Sizes that every stage agrees on."""

TILE_PX = 224
TILE_BYTES = 3 * TILE_PX**2
PLAUSIBLE_MPP = (0.02, 50.0)  # Of a pixel size that a user types.
PLAUSIBLE_FILE_MPP = (0.1, 50.0)  # Of a file's own: below that, its unit is nearly always wrong.
MAP_SIDE = 7  # Of the feature maps that heads take.

WIDE_FACTOR = 2  # The wide view's pixels are this many times as large as a tile's.
# Its network takes a slide in blocks of 4 x 4 tiles with a margin. A block's map has 16 x 16 cells,
# and a head takes 7 x 7 of them around each tile.
BLOCK_TILES, BLOCK_PX, WINDOW_STEP = 4, 512, 3
