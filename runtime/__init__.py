"""Devices, links, the disk and the terminal."""
