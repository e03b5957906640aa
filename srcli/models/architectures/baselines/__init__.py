"""The baselines that the papers compare with, one in each file. No weights are shipped for them."""
