"""The optimizers other than AdamW: Muon, its adaptive form, and the AdamW of --lean."""
