"""From documents to cached tokens and targets."""
