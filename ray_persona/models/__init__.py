"""The architectures, their shared layers, and the model directory format."""
