"""What measures a model or trains for it, through the engine."""
