"""Learning a teacher's next-token distributions."""
