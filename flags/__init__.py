"""From the words of a command to the values of its flags, and their checks. config.py declares the flags."""
