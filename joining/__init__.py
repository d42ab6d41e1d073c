"""How the PCs of a run find, admit and reach each other."""
