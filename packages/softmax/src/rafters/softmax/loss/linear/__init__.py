"""The loss of a linear layer, whose logits exist only a piece at a time."""
