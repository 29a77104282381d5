"""Draft heads, a file per kind. At position p, a head reads token p and hidden state p - 1."""
