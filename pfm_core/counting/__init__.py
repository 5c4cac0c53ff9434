"""Models that are counted or fitted without the trainer, and without torch: n-grams, GloVe and word2vec.

Each counts in two rounds. A function of a chunk of the corpus gives a part for each partition, and a function
of a partition's parts sums them. The flows run both on Ray.
"""
