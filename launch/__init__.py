"""The command line and cluster templates."""
