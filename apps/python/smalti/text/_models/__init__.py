"""From text to tokens and back, for one model. Nothing here knows of HTTP."""
