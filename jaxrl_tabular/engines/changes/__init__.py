"""Where a step may have changed an array, and so what is computed from it, read from their jaxprs.

The answer may name too much, and at worst everything, but never too little.
"""
