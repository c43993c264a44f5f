"""What answers to `import deepspeed`: its module paths and private names.

shim/ holds a package and a distribution of that name. It is on no path until `alias` puts it there.
"""
