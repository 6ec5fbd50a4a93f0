"""Music from a text prompt, on a MusicGen checkpoint."""
