"""The heads that turn a frozen encoder's tokens into masks, their frame, and their training tiles."""
