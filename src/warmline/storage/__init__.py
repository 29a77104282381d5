"""What is kept on disk between runs: transcripts, and cache blocks."""
