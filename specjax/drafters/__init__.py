"""One module a drafting method. Nothing outside this package asks which method is running."""
