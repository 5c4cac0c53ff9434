"""The networks, and the families that configure them."""
