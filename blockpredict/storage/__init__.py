"""Files that are safe to read while they are written, and listings of files."""
