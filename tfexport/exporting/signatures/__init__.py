"""Each file here has a signature and its variants: their graph, references and checks."""
