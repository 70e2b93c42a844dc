"""References, inputs and compilers that the tests share."""
