"""The networks as their papers define them. They import no backend."""
