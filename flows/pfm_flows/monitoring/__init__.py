"""What a run shows of itself: in the Prefect UI, in its report and model cards, and to a webhook."""
