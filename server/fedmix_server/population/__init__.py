"""The clients of a run. All that differs between benchmark runs and sites runs is here."""
