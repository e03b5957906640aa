"""The registry, model cards and networks. Listing models needs no torch."""
