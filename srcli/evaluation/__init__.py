"""Quality metrics, `srcli eval`, `srcli check`, and their tables and reports."""
