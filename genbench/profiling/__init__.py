"""--profile: recording an extra pass, and making tables and a trace of it."""
