"""`Screener`, `Segmenter`, their results and the batch pipeline."""
