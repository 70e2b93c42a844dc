"""What some requests ask of the logits, beyond a draw: log-probabilities and constraints."""
