"""What happens around the steps: resuming, logging, evaluating and saving."""
