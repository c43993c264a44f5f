"""zerocore, under DeepSpeed's name."""

from zerocore.compat.importer import serve

serve()
