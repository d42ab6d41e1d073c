"""What a run leaves on the disk, and how every command opens it: its exports, log, page and lineage."""
