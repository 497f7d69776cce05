"""What fine-tuning needs of a loaded model: a loss that keeps no logits, and safe saving."""
