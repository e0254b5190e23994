# C2W2S4PT on PAN 2015, at a laptop's size. Its dev data has too few ids for early stopping.
epochs: 12
keep: last
batch_size: 64
learning_rate: 0.004
mixed_precision: true
