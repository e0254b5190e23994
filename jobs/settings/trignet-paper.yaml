# TrigNet as Yang, Yang, Ouyang and Quan (ACL 2021) trained it. It needs a GPU.
# They use LIWC 2015: with a licence for it, add --set lexicon=PATH. The number of epochs is this project's choice.
encoder: google-bert/bert-base-uncased
fine_tune: true
tune_embeddings: true
pooling: cls
probe_start: false
word_scores: false
posts_per_user: 50
max_tokens: 70
max_nodes: 500
layers: 1
heads: 12
dropout: 0.2
batch_size: 32
epochs: 10
learning_rate: 0.001
encoder_learning_rate: 0.00002
schedule: constant
clip_norm: null
