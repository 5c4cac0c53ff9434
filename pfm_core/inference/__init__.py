"""Run a trained model."""
