"""Training and scoring of `quality-atto`. Its model card gives the commands."""
