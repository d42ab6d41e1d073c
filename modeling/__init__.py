"""How any Hugging Face model is loaded, probed and made fast."""
