"""CSV and xlsx tables of labels and predictions."""
