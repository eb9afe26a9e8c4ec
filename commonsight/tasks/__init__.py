"""The stages of a run, one in each module. A stage reads blocks, calls the mathematics and writes blocks."""
