"""Reading slides and cutting them into tiles. Nothing here knows of the model."""
