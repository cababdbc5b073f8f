"""The `fairseq-oversmooth` command."""
