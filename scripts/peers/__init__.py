"""The parts of compare_peers.py and compare_generate.py."""
