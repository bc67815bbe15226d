"""The zarr stores: temporary tiles, and predictions that last."""
