"""What a model is trained to do.

An objective is a module around the model, so that it can own others beside it. Its loss is a sum of named
terms. The trainer divides each term's sum by its count over the whole global batch, which makes the loss
the same for any number of workers and any micro-batch size.
"""
