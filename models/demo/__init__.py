"""The bundled demo: a small classifier of geometric shapes, and what made it."""
