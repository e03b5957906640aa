"""Training and test data: datasets, chips, image pairs, degradations and splits."""
