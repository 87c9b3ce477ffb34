"""Read the files of `banditd import`, and send their rows."""
