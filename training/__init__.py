"""What the training loop needs beside the model and the data."""
