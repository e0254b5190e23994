# C2W2S4PT as Liu, Perez and Nowson (EACL 2017) trained it. They state no learning rate: this is Adam's default.
# For the authors' workshop version, which shares the GRUs among the traits, add --set model_per_trait=false.
model_per_trait: true
character_size: 50
word_size: 256  # for --set reads=words
word_hidden: 256
post_hidden: 256
mlp_hidden: 256
dropout: 0.5
batch_size: 32
epochs: 100
patience: 100
learning_rate: 0.001
schedule: constant
clip_norm: null
