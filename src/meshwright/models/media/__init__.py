"""What every model of images or clips can do: label, embed, search, be judged and be exported."""
