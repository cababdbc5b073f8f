"""fairseq's checkpoints, tasks and dictionaries."""
