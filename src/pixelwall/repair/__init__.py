"""Ways to undo an attack: on the pixels, or inside the model."""
