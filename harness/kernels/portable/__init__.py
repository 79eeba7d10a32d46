"""`runtime.portable`: arithmetic that gives the same bits on any processor.

It is built from the operations that IEEE 754 fixes, and from sums that are exact in any order. What
these modules compute is a stored format: any change to a bit of it is a new `VERSION`.
"""

VERSION = 2
PORTABLE = "portable"
"""The name of its back ends."""
