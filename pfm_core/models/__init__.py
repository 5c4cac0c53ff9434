"""One Transformer, and the families that configure it."""
