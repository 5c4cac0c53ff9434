"""From sequences of tokens to inputs and targets, a whole batch at a time.

Each token has a key that depends only on the seed and its place in the series. All chance comes from those
keys, so an example is the same in any batch.
"""
