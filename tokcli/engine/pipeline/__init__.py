"""What happens to text before the model, and to tokens after it."""
