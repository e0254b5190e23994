"""Pretrained BERT-like encoders: file resolution, training and optimized inference."""
