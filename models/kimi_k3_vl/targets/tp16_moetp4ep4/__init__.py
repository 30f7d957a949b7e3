"""16 ranks; each holds a quarter of the width of a quarter of the experts."""
