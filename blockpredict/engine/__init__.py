"""Reading, predicting and encoding blocks. It knows nothing of how they are handed out."""
