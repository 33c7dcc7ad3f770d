"""Matrix products in 16-bit integers, of which x86 multiplies twice as many in a step as of floats."""
