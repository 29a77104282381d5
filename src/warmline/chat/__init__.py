"""Conversations: the prompt that one becomes, and the reply that is read back."""
