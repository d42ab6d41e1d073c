"""From bytes to records. No torch here."""
