# SU4MLC as Lin, Su, Yang, Ma and Sun (EMNLP 2018) trained it. Dropout and epochs are this project's choice.
attention: hybrid
embedding_size: 512
hidden_size: 512
layers: 2
dilations: [1, 2, 3]
vocabulary_size: 50000
pooled_head: false
word_scores: false
sequence_weight: 1.0
decode: beam
beam_size: 5
batch_size: 64
learning_rate: 0.0003
schedule: halving
clip_norm: 10.0
