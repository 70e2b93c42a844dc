"""An engine's options, and the sizes that follow from them."""
