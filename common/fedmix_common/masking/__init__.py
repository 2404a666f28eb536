"""Masked sums: the coordinator learns a total, and no site's part of it."""

MIN_SITES = 3  # by default. Of two, each can subtract itself
MIN_RECORDS = 500  # by default. Of fewer, gradient matching recovers over a sixth
