# SU4MLC on GoEmotions, for comparing kinds of attention: the probabilities read the decoder alone.
pooled_head: false
word_scores: false
pretrained_embeddings: sentence-transformers/all-MiniLM-L6-v2
dropout: 0.2
epochs: 3
mixed_precision: true
