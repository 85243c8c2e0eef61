"""In a bundle, a copy of `tircost/verify/digest.py` takes this file's place."""

from tircost.verify.digest import digest_of_output, mismatch

__all__ = ["digest_of_output", "mismatch"]
