"""The public operations. Each dispatches to a kernel in `gpu` or `cpu`, or to its eager version in `reference`."""
