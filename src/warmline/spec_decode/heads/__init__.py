"""Draft heads, one file a kind. A head's row at position p reads token p and hidden state p - 1."""
