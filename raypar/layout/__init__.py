"""Layouts: the arithmetic of ranks and groups. Needs no cluster, no Ray and no torch."""
