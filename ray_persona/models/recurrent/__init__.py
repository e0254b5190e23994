"""GRUs and LSTMs over packed sequences, shared by C2W2S4PT and SU4MLC."""
