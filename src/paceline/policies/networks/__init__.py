"""What the trainable policies are built from: normalisers, encoders and memory."""
